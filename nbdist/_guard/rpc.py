"""Makes torch.distributed.rpc start in a cell, start again, and start with many ranks."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable

from nbdist._guard import meetings
from nbdist._guard.guard import Guard
from nbdist._machine.limits import usable_cpus
from nbdist._process.background import poll
from nbdist._torch import rpc_agent
from nbdist._torch.group_creation import Arguments, Replacements

# Each peer opens about four connections to TensorPipe's shared-memory transport, whose Unix socket has a backlog
# of 128. A full one fails the connect with EAGAIN, where TCP tries again. That transport also spins while it waits.
# With 40 ranks on a host, stock torch 2.13 fails in this way. Over TCP they start, even on two cores.
# https://github.com/pytorch/pytorch/issues/85607
_MAX_RANKS_FOR_SHARED_MEMORY = 16
_RANKS_PER_CORE_THAT_ARE_SLOW = 4
_STARTED_BEFORE = "RPC has run on these ranks before, so torch lets only the owner of an RRef send it"
_START_AFRESH = "For all of RPC, run %dist_restart and then call init_rpc only once: it keeps running between cells."


class Rpc:
    def __init__(self, guard: Guard, check_identity: Callable[[str, int, int, str | None], None]) -> None:
        self._guard = guard
        self._plan = guard.plan
        self._check_identity = check_identity
        self._starts = 0
        self._starts_of_all = {0}
        """How often each rank had started RPC before the present start. A replaced rank differs."""

    def install(self) -> Replacements:
        """Make the smaller patches, and return torch's functions, each with what should take its place."""
        if not rpc_agent.is_available():
            return {}
        on_fullest_host = max(collections.Counter(self._plan.hosts).values())
        on_one_machine = max(on_fullest_host, self._plan.world_size / 2)  # two hosts may be one machine
        if on_one_machine > _MAX_RANKS_FOR_SHARED_MEMORY:
            rpc_agent.default_to_tcp()
        rpc_agent.explain_refused_rrefs(f"{_STARTED_BEFORE}. {_START_AFRESH}")
        self._stock_init, self._stock_shutdown = rpc_agent.init_and_shutdown()
        return {self._stock_init: self._init_rpc, self._stock_shutdown: self._shutdown}

    def _init_rpc(self, arguments: Arguments) -> None:
        guard = self._guard
        plan = self._plan
        url = getattr(arguments["rpc_backend_options"], "init_method", None)
        self._check_identity("init_rpc", arguments["rank"], arguments["world_size"], url)
        guard.store.set(f"rpc starts/{plan.rank}", str(self._starts))
        self._meet("init_rpc")
        starts = guard.store.multi_get([f"rpc starts/{rank}" for rank in range(plan.world_size)])
        self._starts_of_all = set(map(int, starts))
        self._starts += 1
        if rpc_agent.is_running():  # as when a cell that failed before its shutdown is run again
            guard.notice("RPC was still running, and has been started anew. Earlier RRefs are void.")
            self._stock_shutdown(graceful=False)
        if any(self._starts_of_all):
            guard.notice(f"{_STARTED_BEFORE}, and frees the values of RRefs only at shutdown. {_START_AFRESH}")
        workers = plan.hosts.count(plan.hosts[plan.rank])
        cores = usable_cpus()
        if workers > _RANKS_PER_CORE_THAT_ARE_SLOW * cores:
            guard.notice(f"{workers} RPC workers share {cores} cores: if calls time out, raise rpc_timeout.")
        rpc_agent.forget_earlier_starts()  # a rank that was replaced knows nothing of them
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "You are using a Backend")  # torch's complaint about its own code
            self._stock_init(**{**arguments, "rank": plan.rank, "world_size": plan.world_size})

    def _shutdown(self, arguments: Arguments) -> None:
        """Shut down after a wait that the guard sees. Servers spend the cell in it, and their client may fail."""
        if arguments["graceful"] and not arguments["timeout"] and rpc_agent.is_running():
            self._meet("rpc.shutdown")
        if not (arguments["graceful"] and any(self._starts_of_all) and rpc_agent.is_running()):
            self._stock_shutdown(**arguments)
            return
        # torch's shutdown would wait for RRefs to be given back, which only a process's first agent can do.
        try:
            rpc_agent.wait_for_all_workers(arguments["timeout"])
            if len(self._starts_of_all) == 1:
                rpc_agent.join(arguments["timeout"])
            else:  # `join` numbers its barriers by process, so a replaced rank would miss them
                poll(rpc_agent.has_no_calls_under_way, self._guard.check)
                self._meet("rpc.shutdown")
        finally:
            self._stock_shutdown(graceful=False)

    def _meet(self, name: str) -> None:
        meetings.meet(self._guard, name, name, range(self._plan.world_size))
