"""The rank's process groups, and the live backend behind each group object that the user holds."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from nbdist._guard.backends.nccl.launches import Communicator
from nbdist._guard.backends.transports import OTHER, TRANSPORTS
from nbdist._guard.channels import Channel
from nbdist._guard.records import OpenReceives, Record, Transport
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.requests import DEFAULT_CHANNEL, GroupSpec
from nbdist._torch import process_groups, works


class Group:
    """A process group. Its handle lasts, while a healing replaces `live`, the group that has its backends."""

    channel: Channel
    gpu_channel: Channel
    """The channel of the group's NCCL operations, which pair up apart from its gloo operations."""

    def __init__(self, spec: GroupSpec, handle: Any, rank: int) -> None:
        self.spec = spec
        self.handle = handle
        """What the user, DDP and DeviceMesh hold. It never changes."""
        self.rank = spec.members.index(rank)
        self.label = "" if spec.channel == DEFAULT_CHANNEL else f"group {spec.name[:8]} of {name_ranks(spec.members)}"
        backend_names = process_groups.backend_names(spec.backend)
        self.transports = {device: TRANSPORTS.get(name, OTHER) for device, name in backend_names.items()}
        self.has_nccl = any(transport.on_stream for transport in self.transports.values())
        self.was_connected = spec.connected
        self.is_bound = False
        """The group was given a `device_id`, so it connects at once, and all its messages use its one communicator."""
        self.plugin_options: object = None
        """What the user passed for a backend other than NCCL."""
        self.timeout: timedelta | None = None
        """The group's time-out, which is set only while a script runs."""
        self.point_at(handle)
        if spec.bound_to_gpu:
            self.bind(torch.device("cuda", torch.cuda.current_device()))

    def bind(self, device: torch.device | None) -> None:
        self.handle.bound_device_id = device
        self.is_bound = device is not None

    def describe(self) -> GroupSpec:
        """Return all that another rank needs to build this group again."""
        settings = process_groups.nccl_settings(self.nccl_options()) if self.has_nccl else ()
        return dataclasses.replace(self.spec, connected=self.was_connected, bound_to_gpu=self.is_bound, nccl=settings)

    def nccl_options(self) -> Any:
        return process_groups.native_backend(self.live, torch.device("cuda")).options

    def nccl_has_failed(self) -> bool:
        """Return whether torch's watchdog has seen an NCCL error. This does not ask the GPU."""
        if not self.has_nccl:
            return False
        error = process_groups.native_backend(self.live, torch.device("cuda")).get_error()
        return bool(error.name != "SUCCESS")

    def point_at(self, live: Any) -> None:
        """Have the backends of `live` serve the group, and forget all that was known of the old ones."""
        self.live = live
        self.replacement = None if live is self.handle else live.boxed()
        """What the tap passes on to a kernel in the place of the handle."""
        self.direct: dict[str, Any] = {}
        """gloo for the CPU and NCCL for the GPU, by type of device. The tap may call them without the dispatcher."""
        for device, name in (("cpu", "gloo"), ("cuda", "nccl")):
            if self.transports.get(device) is TRANSPORTS[name]:
                self.direct[device] = _backend(live, torch.device(device))
        self.is_connected = False
        self.connecting = threading.Lock()
        self.connected_channels: set[str] = set()
        """The channels on which NCCL has carried a message."""
        self.communicators: dict[int | None, Communicator] = collections.defaultdict(Communicator)
        """The group's own communicator is under None, and that of a pair is under the peer's rank."""
        self.any_source: dict[int, OpenReceives] = {}
        self.batch: list[tuple[Record, Callable[[], object]]] | None = None
        """The operations of an open batch, each with the call that issues it."""

    def verify(self, device: torch.device) -> None:
        """Test the group with an all_reduce, directly on the backend so that it does not count as the user's."""
        size = len(self.spec.members)
        probe = torch.tensor([self.rank + 1], device=device)
        works.native_wait(_backend(self.live, device).allreduce([probe]))
        if probe.item() != size * (size + 1) // 2:
            raise RuntimeError(f"a test all_reduce on the new group gave {probe.item()}")

    def backends(self) -> dict[Transport, Any]:
        """Return the live backends, by their transports."""
        served = process_groups.devices_of(self.live)
        backends = {}
        for name, transport in self.transports.items():
            if torch.device(name) in served:
                backends[transport] = _backend(self.live, torch.device(name))
        return backends


def _backend(live: Any, device: torch.device) -> Any:
    """Return the device's backend. If torch has moved that lookup there is no tap, so the group itself will do."""
    try:
        return process_groups.native_backend(live, device)
    except AttributeError:
        return live


def sever(groups: list[Group]) -> None:
    """End every operation of these groups that runs on the host."""
    by_transport = collections.defaultdict(list)
    for group in sorted(groups, key=lambda group: group.spec, reverse=True):  # the same order on every rank
        for transport, backend in group.backends().items():
            by_transport[transport].append(backend)
    for transport, backends in by_transport.items():
        transport.sever(backends)
