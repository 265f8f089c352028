"""Makes torch.distributed.rpc start in a cell, start again, and start with many ranks.

All use of its private API is here.
"""

from __future__ import annotations

import collections
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

from nbdist._guard.guard import Guard
from nbdist._machine.limits import usable_cpus
from nbdist._process.background import poll
from nbdist._torch import patches

# Each peer opens about four connections to TensorPipe's shared-memory transport, whose Unix socket has a backlog
# of 128. A full one fails the connect with EAGAIN, where TCP tries again. That transport also spins while it waits.
_MAX_RANKS_FOR_SHARED_MEMORY = 16
_RANKS_PER_CORE_THAT_ARE_SLOW = 4
_STARTED_BEFORE = "RPC has run on these ranks before, so torch lets only the owner of an RRef send it"
_START_AFRESH = "For all of RPC, run %dist_restart and then call init_rpc only once: it keeps running between cells."

_rpc: Any = importlib.import_module("torch.distributed.rpc")


class Rpc:
    def __init__(self, guard: Guard, check_identity: Callable[[str, int, int, str | None], None]):
        self._guard = guard
        self._plan = guard.plan
        self._check_identity = check_identity
        self._starts = 0
        self._starts_of_all = {0}
        """How often each rank had started RPC before the present start. A replaced rank differs."""

    def install(self) -> list[tuple[Any, Callable[[dict[str, Any]], None]]]:
        """Returns torch's functions, each with what should take its place."""
        if not (_rpc.is_available() and hasattr(_rpc, "TensorPipeAgent")):
            return []
        # Two hosts may be one machine, hence the half of the world.
        ranks_per_machine = max(*collections.Counter(self._plan.hosts).values(), self._plan.world_size / 2)
        if ranks_per_machine > _MAX_RANKS_FOR_SHARED_MEMORY:
            _default_to_tcp()
        with patches.feature("advice on RRefs"):
            _explain_refused_rrefs()
        self._stock_init, self._stock_shutdown = _rpc.init_rpc, _rpc.shutdown
        return [(_rpc.init_rpc, self._init_rpc), (_rpc.shutdown, self._shutdown)]

    def _init_rpc(self, arguments: dict[str, Any]) -> None:
        plan, url = self._plan, getattr(arguments["rpc_backend_options"], "init_method", None)
        self._check_identity("init_rpc", arguments["rank"], arguments["world_size"], url)
        self._guard.store.set(f"rpc starts/{plan.rank}", str(self._starts))
        self._guard.meet("init_rpc", "init_rpc", range(plan.world_size))
        self._starts_of_all = set(
            map(int, self._guard.store.multi_get([f"rpc starts/{r}" for r in range(plan.world_size)]))
        )
        self._starts += 1
        if _rpc.api._is_current_rpc_agent_set():  # as when a cell that failed before its shutdown is run again
            self._guard.notice("RPC was still running, and has been started anew. Earlier RRefs are void.")
            self._stock_shutdown(graceful=False)
        if any(self._starts_of_all):
            self._guard.notice(f"{_STARTED_BEFORE}, and frees the values of RRefs only at shutdown. {_START_AFRESH}")
        here, cores = plan.hosts.count(plan.hosts[plan.rank]), usable_cpus()
        if here > _RANKS_PER_CORE_THAT_ARE_SLOW * cores:
            self._guard.notice(f"{here} RPC workers share {cores} cores: if calls time out, raise rpc_timeout.")
        # These count the earlier starts, of which a rank that was replaced knows nothing.
        _rpc._init_counter = 0
        _rpc.api._all_gather_sequence_id.clear()
        _rpc.api._all_gather_sequence_id_to_states.clear()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a Backend")  # torch's complaint about its own code
            self._stock_init(**{**arguments, "rank": plan.rank, "world_size": plan.world_size})

    def _shutdown(self, arguments: dict[str, Any]) -> None:
        """Servers spend the cell in here. Wait where the guard sees it, and can release them if their client fails."""
        if arguments["graceful"] and not arguments["timeout"] and _rpc.api._is_current_rpc_agent_set():
            self._guard.meet("rpc.shutdown", "rpc.shutdown", range(self._plan.world_size))
        if not (arguments["graceful"] and any(self._starts_of_all) and _rpc.api._is_current_rpc_agent_set()):
            self._stock_shutdown(**arguments)
            return
        # torch's shutdown would wait for RRefs to be given back, which only a process's first agent can do.
        try:
            _rpc.api._wait_all_workers(arguments["timeout"])
            if len(self._starts_of_all) == 1:
                _rpc.api._get_current_rpc_agent().join(shutdown=True, timeout=arguments["timeout"])
            else:
                self._await_calls()
        finally:
            self._stock_shutdown(graceful=False)

    def _await_calls(self) -> None:
        """Stands in for the agent's `join`, which numbers barriers by process, so a replaced rank would miss them."""
        guard, ranks, agent = self._guard, range(self._plan.world_size), _rpc.api._get_current_rpc_agent()
        poll(lambda: agent.get_metrics()["agent.client_active_calls"] == "0", guard.check)
        guard.meet("rpc.shutdown", "rpc.shutdown", ranks)


def _explain_refused_rrefs() -> None:
    """torch binds its table of RRefs to a process's first agent, through which it would confirm this one."""
    pickler = _rpc.internal._InternalRPCPickler
    stock = pickler._py_rref_receiver

    @functools.wraps(stock)
    def receive(_: type, fork_data: object) -> object:
        try:
            return stock(fork_data)
        except RuntimeError as error:
            if "RPC is no longer running" not in str(error):
                raise
            raise RuntimeError(f"{_STARTED_BEFORE}. {_START_AFRESH}") from None

    patches.replace(pickler, "_py_rref_receiver", classmethod(receive))


def _default_to_tcp() -> None:
    """Options do not tell afterwards whether their transports were chosen, so this is decided as they are made."""
    options = _rpc.TensorPipeRpcBackendOptions
    stock = options.__init__

    @functools.wraps(stock)
    def initialise(self: Any, *, _transports: list[str] | None = None, **named: Any) -> None:
        stock(self, _transports=_transports or ["uv"], **named)

    patches.replace(options, "__init__", initialise)
