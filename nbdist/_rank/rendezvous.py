"""Makes start-up code pasted from scripts join the pool, whatever address and port it names."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from nbdist._guard import generations, timeouts
from nbdist._guard.groups import Group
from nbdist._guard.guard import Guard
from nbdist._guard.rpc import Rpc
from nbdist._guard.subgroups import Subgroups
from nbdist._protocol.hosts import RankPlan
from nbdist._protocol.requests import DEFAULT_CHANNEL, NCCL_AND_GLOO
from nbdist._rank import child_processes
from nbdist._rank.scripts.joining import Joining
from nbdist._rank.uplink import Uplink
from nbdist._torch import internals, patches
from nbdist._torch.compiler import untraced


class Rendezvous:
    """The default group is never really destroyed, only hidden, so the models built on it keep working."""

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
            self._replace(
                (internals.init_process_group, self._init_process_group, self._init_in_fork),
                (internals.destroy_process_group, self._destroy_process_group, self._destroy_in_fork),
                *(
                    (original, replacement, functools.partial(self._make_group_in_fork, original))
                    for original, replacement in self._subgroups.install()
                ),
            )
            handlers = internals.rendezvous_handlers()
            self._stock_handlers = dict(handlers)
            handlers.update(env=self._rendezvous, tcp=self._rendezvous)
            patches.on_rollback(lambda: handlers.update(self._stock_handlers))
        with patches.feature("RPC"):
            functions = Rpc(self._guard, self._check_identity).install()
            self._replace(*((original, replacement, original) for original, replacement in functions))
        generations.install()

    def _replace(self, *functions: tuple[Any, Callable[[dict[str, Any]], Any], Any]) -> None:
        internals.replace_everywhere({each[0]: self._stand_in(*each) for each in functions})

    def _stand_in(self, original: Any, on_the_rank: Callable[[dict[str, Any]], Any], in_fork: Any) -> object:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def function(*arguments: Any, **named: Any) -> Any:
            bound = signature.bind(*arguments, **named)
            bound.apply_defaults()
            return on_the_rank(dict(bound.arguments)) if os.getpid() == self._pid else in_fork(**bound.arguments)

        return untraced(function)

    def _init_in_fork(self, **arguments: Any) -> None:
        if dist.group.WORLD is None or dist.group.WORLD in self._guard.groups:
            self._hide_the_ranks_groups()
        internals.init_process_group(**arguments)

    def _destroy_in_fork(self, group: Any) -> None:
        if (group or dist.group.WORLD) not in self._guard.groups:
            internals.destroy_process_group(group)
        elif group in (None, dist.group.WORLD):
            self._hide_the_ranks_groups()

    def _make_group_in_fork(self, original: Any, **arguments: Any) -> Any:
        if dist.group.WORLD in self._guard.groups:
            self._guard.check()  # raises in a forked child
        return original(**arguments)

    def _hide_the_ranks_groups(self) -> None:
        """A forked child only hides the groups. To destroy them would close connections shared with the rank."""
        for handle in self._guard.groups.keys() & internals.world().pg_map.keys():
            internals.unregister(handle)
        internals.set_default_group(None)
        internals.world().group_count = 0

    @contextlib.contextmanager
    def for_script(self, is_standalone: bool, before_joining: Callable[[], None] | None = None) -> Iterator[None]:
        """A script finds no default group, gets the backend that it asks for, and its time-outs hold."""
        subgroups = self._subgroups
        self._in_script = subgroups.keeps_timeouts = True
        self._may_use_stock_groups = subgroups.keeps_default_timeouts = is_standalone
        self._before_joining = before_joining
        internals.set_default_group(None)
        try:
            yield
        finally:
            self._in_script = self._may_use_stock_groups = subgroups.keeps_timeouts = False
            self._before_joining = None
            for group in [group for group in self._guard.groups.values() if group.timeout]:
                timeouts.limit(group, None)

    def after_cell(self) -> None:
        self._subgroups.close_destroyed()
        self._restore_default_group()

    def _restore_default_group(self) -> None:
        if default := self._default_group():
            internals.set_default_group(default.handle)

    def _default_group(self) -> Group | None:
        return next((group for group in self._guard.groups.values() if group.spec.channel == DEFAULT_CHANNEL), None)

    def _init_process_group(self, arguments: dict[str, Any]) -> None:
        if self._in_script and dist.is_initialized():
            raise ValueError("trying to initialize the default process group twice!")
        if self._may_use_stock_groups and self._is_for_other_ranks(arguments):
            self._use_stock_groups(arguments)
            return
        self._check_identity("init_process_group", arguments["rank"], arguments["world_size"], arguments["init_method"])
        if self._before_joining:
            self._before_joining()
        asked = str(arguments["backend"]).lower()
        timeout = self._subgroups.timeout_for(arguments["timeout"], asked)
        if not dist.is_initialized():
            everyone = range(self._plan.world_size)
            meet = functools.partial(
                self._guard.meet, "init_process_group", "init_process_group", everyone, "", timeout
            )
            if self.joining and self._default_group() is None:
                self.joining.join(arguments["device_id"], meet)
            else:
                meet()
            self._restore_default_group()
        default = self._default_group()
        if self._in_script and not self._pool_serves(asked):
            handle = dist.new_group(timeout=arguments["timeout"], backend=asked, pg_options=arguments["pg_options"])
            internals.set_default_group(handle)
            if group := self._guard.groups.get(handle):
                self._subgroups.bind(group, arguments["device_id"], "init_process_group")
            return
        if default and timeout:
            timeouts.limit(default, timeout)
        if default and not self._plan.guard:
            generations.set_timeout(default, arguments["timeout"] or internals.NEVER)
        if default and default.has_nccl:
            self._set_up_nccl(default, asked, arguments["pg_options"], arguments["device_id"])
        without_nccl = "nccl" in asked and "nccl" not in self._plan.backend
        served = f" NCCL is not in use here, so {self._plan.backend} serves." if without_nccl else ""
        joined = (
            "" if self._in_script else "init_process_group joined the pool's own group; no address or port is needed."
        )
        if joined or served:
            self._uplink.notice(f"{joined}{served}".strip())

    def _pool_serves(self, asked: str) -> bool:
        """gloo stands in for NCCL where the pool has none."""
        return asked in ("none", "undefined", self._plan.backend) or "nccl" in asked

    def _is_for_other_ranks(self, arguments: dict[str, Any]) -> bool:
        """Whether the group has a store, file or port of its own, and numbers its ranks otherwise than the pool."""
        has_own_store = arguments["store"] is not None or not (arguments["init_method"] or "env:").startswith("env:")
        numbers = (arguments["rank"], self._plan.rank), (arguments["world_size"], self._plan.world_size)
        return has_own_store and any(given not in (-1, None, actual) for given, actual in numbers)

    def _use_stock_groups(self, arguments: dict[str, Any]) -> None:
        """From here on the rank makes its groups as a fork does, with torch alone."""
        self._uplink.notice("The script's group has other ranks than the job, so its hangs are not detected.")
        self._pid = 0
        self._hide_the_ranks_groups()
        self._guard.groups.clear()
        internals.init_process_group(**arguments)

    def _set_up_nccl(self, default: Group, asked: str, options: Any, device: Any) -> None:
        if default.spec.backend == NCCL_AND_GLOO:
            internals.report_backend_as(default.handle, asked if ":" in asked else "nccl")
        if isinstance(options, type(default.nccl_options())):
            wanted = internals.nccl_settings(options)
            if default.is_connected and not set(wanted).issubset(default.describe().nccl):
                self._uplink.notice("NCCL is connected already, so pg_options apply only after %dist_restart.")
            internals.nccl_options(wanted, default.nccl_options())
        self._subgroups.bind(default, device, "init_process_group")

    def _destroy_process_group(self, arguments: dict[str, Any]) -> None:
        handle, default = arguments["group"], self._default_group()
        if handle is not None and handle is not dist.group.WORLD:
            self._subgroups.destroy(handle)
            return
        # A script's default group on another backend is only hidden too.
        for other in [
            other for other in self._guard.groups if default and other not in (default.handle, dist.group.WORLD)
        ]:
            self._subgroups.destroy(other)
        if default and default.is_bound:
            default.bind(None)
        internals.set_default_group(None)

    def _rendezvous(self, url: str, **named: Any) -> Iterator[tuple[Any, int, int]]:
        """For RPC, which asks for a store by URL."""
        if os.getpid() != self._pid:
            yield from self._stock_handlers[urllib.parse.urlparse(url).scheme](url, **named)
        self._check_identity("The rendezvous", -1, -1, url)
        seq = self._guard.meet("init_rpc", "rendezvous", range(self._plan.world_size))
        yield self._guard.connect(f"rendezvous/{seq}"), self._plan.rank, self._plan.world_size

    def _check_identity(self, what: str, rank: int, world_size: int | None, url: str | None) -> None:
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
                truth = f"this is rank {actual}" if name == "rank" else f"the pool has {actual} ranks"
                raise ValueError(
                    f"{what} was given {name}={claimed}, but {truth}. Pass the variables `rank` and `world_size`, "
                    f"or leave them out. To change the number of ranks, run %dist_init -n N."
                )
