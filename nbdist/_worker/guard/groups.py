"""The rank's process groups, and the live backend behind each group object that the user holds."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.requests import DEFAULT_CHANNEL, GroupSpec
from nbdist._worker.guard import internals
from nbdist._worker.guard.journal import Channel, Record
from nbdist._worker.guard.transports import OTHER, TRANSPORTS, Gloo, Nccl, Transport


class Group:
    channel: Channel

    def __init__(self, spec: GroupSpec, handle: Any, rank: int) -> None:
        self.spec = spec
        self.handle = handle
        """What the user, DDP and DeviceMesh hold. It never changes."""
        self.rank = spec.members.index(rank)
        self.label = "" if spec.channel == DEFAULT_CHANNEL else f"group {spec.name[:8]} of {name_ranks(spec.members)}"
        self.transports = {
            device: TRANSPORTS.get(backend, OTHER) for device, backend in internals.backend_names(spec.backend).items()
        }
        self.nccl = next((transport for transport in self.transports.values() if isinstance(transport, Nccl)), None)
        self.point_at(handle)

    def point_at(self, live: Any) -> None:
        self.live = live
        self.replacement = None if live is self.handle else live.boxed()
        on_gloo = isinstance(self.transports.get("cpu"), Gloo)
        self.cpu_gloo = internals.native_backend(live, torch.device("cpu")) if on_gloo else None
        self.connected: set[object] = set()
        """The NCCL communicators that exist: None for the group's own, or a peer."""
        self.any_source: list[Record] = []
        self.batch: list[tuple[Record, Callable[[], object]]] | None = None
        """The operations of an open batch, each with the call that issues it."""

    def verify(self, device: torch.device) -> None:
        """A real collective, on the backend itself so that it does not count as one of the user's."""
        size = len(self.spec.members)
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():  # it is per thread
            probe = torch.tensor([self.rank + 1], device=device)
            internals.native_wait(internals.native_backend(self.live, device).allreduce([probe]))
            if probe.item() != size * (size + 1) // 2:
                raise RuntimeError(f"a test all_reduce on the new group gave {probe.item()}")

    def backends(self) -> dict[Transport, Any]:
        usable = [device for device in self.transports if torch.device(device) in self.live._device_types]
        return {self.transports[name]: internals.native_backend(self.live, torch.device(name)) for name in usable}


def sever(groups: list[Group]) -> None:
    by_transport = collections.defaultdict(list)
    for group in sorted(groups, key=lambda group: group.spec, reverse=True):  # the same order on every rank
        for transport, backend in group.backends().items():
            by_transport[transport].append(backend)
    for transport, backends in by_transport.items():
        transport.sever(backends)
