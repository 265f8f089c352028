"""Makes start-up code pasted from scripts join the pool, whatever address and port it names."""

from __future__ import annotations

import contextlib
import os
import urllib.parse
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from nbdist._guard import generations, meetings, timeouts
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.rpc import Rpc
from nbdist._guard.subgroups import Subgroups
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.requests import DEFAULT_CHANNEL, NCCL_AND_GLOO
from nbdist._rank import child_processes
from nbdist._rank.scripts.joining import Joining
from nbdist._rank.uplink import Uplink
from nbdist._torch import group_creation, patches, process_groups
from nbdist._torch.group_creation import Arguments


class Rendezvous:
    """Takes the place of torch's functions that start and end a job.

    The default group is never really destroyed, only hidden, so the models built on it keep working.
    """

    def __init__(self, guard: Guard, uplink: Uplink) -> None:
        self.joining: Joining | None = None
        """Under `nbdist run`, this makes the default group at the script's first `init_process_group`."""
        self._guard = guard
        self._uplink = uplink
        self._pid = os.getpid()
        self._subgroups = Subgroups(guard)
        self._in_script = False
        self._may_use_stock_groups = False
        self._before_joining: Callable[[], None] | None = None

    @property
    def _plan(self) -> RankPlan:
        """The guard's own, which changes if a script chooses another GPU."""
        return self._guard.plan

    def install(self) -> None:
        with patches.feature("rendezvous"):
            replacements = {
                group_creation.init_process_group: self._by_process(self._init_process_group, self._init_in_fork),
                group_creation.destroy_process_group: self._by_process(self._destroy, self._destroy_in_fork),
            }
            makers = {group_creation.split_group: _split_as_torch_does, **self._subgroups.install()}
            for original, replacement in makers.items():
                on_the_rank = partial(_make_group, replacement)
                replacements[original] = self._by_process(on_the_rank, partial(self._make_group_in_fork, original))
            group_creation.replace_everywhere(replacements)
            self._stock_handlers = group_creation.patch_rendezvous(self._rendezvous)
        with patches.feature("RPC"):
            replacements = {}
            for original, replacement in Rpc(self._guard, self._check_identity).install().items():
                replacements[original] = self._by_process(replacement, original)
            group_creation.replace_everywhere(replacements)
        process_groups.patch_group_stores()

    def _by_process(
        self, on_the_rank: Callable[[Arguments], Any], in_fork: Callable[..., Any]
    ) -> Callable[[Arguments], Any]:
        """Return a replacement that calls one function on the rank itself, and the other in a forked child."""

        def replacement(arguments: Arguments) -> Any:
            if os.getpid() == self._pid:
                return on_the_rank(arguments)
            return in_fork(**arguments)

        return replacement

    # In a forked child

    def _init_in_fork(self, **arguments: Any) -> None:
        if dist.group.WORLD is None or dist.group.WORLD in self._guard.groups:
            self._hide_the_ranks_groups()
        group_creation.init_process_group(**arguments)

    def _destroy_in_fork(self, group: Any) -> None:
        if (group or dist.group.WORLD) not in self._guard.groups:
            group_creation.destroy_process_group(group)
        elif group in (None, dist.group.WORLD):
            self._hide_the_ranks_groups()

    def _make_group_in_fork(self, original: Any, **arguments: Any) -> Any:
        if dist.group.WORLD in self._guard.groups:
            self._guard.check()  # raises in a forked child
        return original(**arguments)

    def _hide_the_ranks_groups(self) -> None:
        """Take the groups out of torch's registry. To destroy them would close connections shared with the rank."""
        for handle in list(self._guard.groups):
            if process_groups.is_registered(handle):
                process_groups.unregister(handle)
        process_groups.set_default_group(None)
        process_groups.set_group_count(0)

    # Cells and scripts

    @contextlib.contextmanager
    def for_script(self, is_standalone: bool, before_joining: Callable[[], None] | None = None) -> Iterator[None]:
        """Act as under torchrun within the block.

        A script finds no default group, gets the backend that it asks for, and its time-outs hold.
        """
        self._in_script = True
        self._may_use_stock_groups = is_standalone
        self._before_joining = before_joining
        self._subgroups.keeps_timeouts = True
        self._subgroups.keeps_default_timeouts = is_standalone
        process_groups.set_default_group(None)
        try:
            yield
        finally:
            self._in_script = False
            self._may_use_stock_groups = False
            self._before_joining = None
            self._subgroups.keeps_timeouts = False
            for group in list(self._guard.groups.values()):
                if group.timeout:
                    timeouts.limit(group, None)

    def after_cell(self) -> None:
        self._subgroups.close_destroyed()
        self._restore_default_group()

    def _restore_default_group(self) -> None:
        if default := self._default_group():
            process_groups.set_default_group(default.handle)

    def _default_group(self) -> Group | None:
        return next((group for group in self._guard.groups.values() if group.spec.channel == DEFAULT_CHANNEL), None)

    # init_process_group

    def _init_process_group(self, arguments: Arguments) -> None:
        if self._in_script and dist.is_initialized():
            raise ValueError("trying to initialize the default process group twice!")
        if self._may_use_stock_groups and self._is_for_other_ranks(arguments):
            self._use_stock_groups(arguments)
            return
        group_creation.refuse_torchcomms()
        self._check_identity("init_process_group", arguments["rank"], arguments["world_size"], arguments["init_method"])
        if self._before_joining:
            self._before_joining()
        backend = str(arguments["backend"]).lower()
        timeout = self._subgroups.timeout_for(arguments["timeout"], backend)
        if not dist.is_initialized():
            self._join(arguments["device_id"], timeout)
        if self._in_script and not self._pool_serves(backend):
            self._make_other_default_group(backend, arguments)
            return
        if default := self._default_group():
            if timeout:
                timeouts.limit(default, timeout)
            if not self._plan.guard:
                generations.set_timeout(default, arguments["timeout"] or process_groups.NEVER)
            if default.has_nccl:
                self._set_up_nccl(default, backend, arguments["pg_options"], arguments["device_id"])
        self._say_what_serves(backend)

    def _join(self, device: Any, timeout: timedelta | None) -> None:
        """Wait for every rank, and show the hidden default group again. Under `nbdist run`, make it first."""
        name = "init_process_group"
        meet = partial(meetings.meet, self._guard, name, name, range(self._plan.world_size), timeout=timeout)
        if self.joining and self._default_group() is None:
            self.joining.join(device, meet)
        else:
            meet()
        self._restore_default_group()

    def _pool_serves(self, backend: str) -> bool:
        """Whether the pool's own group will do for this backend. gloo stands in for NCCL where the pool has none."""
        return backend in ("none", "undefined", self._plan.backend) or "nccl" in backend

    def _make_other_default_group(self, backend: str, arguments: Arguments) -> None:
        handle = dist.new_group(timeout=arguments["timeout"], backend=backend, pg_options=arguments["pg_options"])
        process_groups.set_default_group(handle)
        if group := self._guard.groups.get(handle):
            self._subgroups.bind(group, arguments["device_id"], "init_process_group")

    def _set_up_nccl(self, default: Group, backend: str, options: Any, device: Any) -> None:
        if default.spec.backend == NCCL_AND_GLOO:
            process_groups.report_backend_as(default.handle, backend if ":" in backend else "nccl")
        if isinstance(options, type(default.nccl_options())):
            wanted = process_groups.nccl_settings(options)
            if default.is_connected and not set(wanted).issubset(default.describe().nccl):
                self._uplink.notice("NCCL is connected already, so pg_options apply only after %dist_restart.")
            process_groups.nccl_options(wanted, default.nccl_options())
        self._subgroups.bind(default, device, "init_process_group")

    def _say_what_serves(self, backend: str) -> None:
        sentences = []
        if not self._in_script:
            sentences.append("init_process_group joined the pool's own group; no address or port is needed.")
        if "nccl" in backend and "nccl" not in self._plan.backend:
            sentences.append(f"NCCL is not in use here, so {self._plan.backend} serves.")
        if sentences:
            self._uplink.notice(" ".join(sentences))

    def _is_for_other_ranks(self, arguments: Arguments) -> bool:
        """Whether the group has a store, file or port of its own, and numbers its ranks otherwise than the pool."""
        url = arguments["init_method"] or "env:"
        if arguments["store"] is None and url.startswith("env:"):
            return False
        has_other_rank = arguments["rank"] not in (-1, None, self._plan.rank)
        has_other_size = arguments["world_size"] not in (-1, None, self._plan.world_size)
        return has_other_rank or has_other_size

    def _use_stock_groups(self, arguments: Arguments) -> None:
        """Have the rank make its groups as a fork does from here on, with torch alone."""
        self._uplink.notice("The script's group has other ranks than the job, so its hangs are not detected.")
        self._pid = 0
        self._hide_the_ranks_groups()
        self._guard.groups.clear()
        group_creation.init_process_group(**arguments)

    def _check_identity(self, what: str, rank: int, world_size: int | None, url: str | None) -> None:
        """Raise if start-up code claims another rank or size than the pool's, by argument, URL or environment."""
        child_processes.note_pools_port(url)
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url or "").query))
        by_environment = (url or "env://").startswith("env://")
        for name, given, actual in (
            ("world_size", world_size, self._plan.world_size),
            ("rank", rank, self._plan.rank),
        ):
            variable = os.environ.get(name.upper(), actual) if by_environment else actual
            claimed = given if given not in (-1, None) else query.get(name, variable)
            if str(claimed) != str(actual):
                whole = "pool"
                resize = "run %dist_init -n N"
                if self.joining:
                    whole = "job"
                    resize = "use `nbdist run --nproc-per-node N`, or have a launcher start `nbdist wrap` for each"
                truth = f"this is rank {actual}" if name == "rank" else f"the {whole} has {actual} ranks"
                raise ValueError(
                    f"{what} was given {name}={claimed}, but {truth}. Pass the variables `rank` and `world_size`, "
                    f"or leave them out. To change the number of ranks, {resize}."
                )

    # The other replacements

    def _destroy(self, arguments: Arguments) -> None:
        """Take the place of destroy_process_group."""
        handle = arguments["group"]
        if handle is not None and handle is not dist.group.WORLD:
            self._subgroups.destroy(handle)
            return
        if default := self._default_group():
            only_hidden = (default.handle, dist.group.WORLD)  # these differ if a script has asked for another backend
            for other in list(self._guard.groups):
                if other not in only_hidden:
                    self._subgroups.destroy(other)
            if default.is_bound:
                default.bind(None)
        process_groups.set_default_group(None)

    def _rendezvous(self, url: str, **named: Any) -> Iterator[tuple[Any, int, int]]:
        """Give the pool's store to code that asks for one by URL, as RPC does."""
        if os.getpid() != self._pid:
            yield from self._stock_handlers[urllib.parse.urlparse(url).scheme](url, **named)
        self._check_identity("The rendezvous", -1, -1, url)
        seq = meetings.meet(self._guard, "init_rpc", "rendezvous", range(self._plan.world_size))
        yield self._guard.connect(f"rendezvous/{seq}"), self._plan.rank, self._plan.world_size


def _make_group(make: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    group_creation.refuse_torchcomms()
    return make(arguments)


def _split_as_torch_does(arguments: Arguments) -> Any:
    return group_creation.split_group(**arguments)
