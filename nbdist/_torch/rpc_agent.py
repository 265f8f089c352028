"""The private parts of torch.distributed.rpc."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from nbdist._torch import names, patches

_rpc: Any = importlib.import_module("torch.distributed.rpc")


def is_available() -> bool:
    return bool(_rpc.is_available()) and hasattr(_rpc, "TensorPipeAgent")


def is_running() -> bool:
    api = names.imported("torch.distributed.rpc.api")
    return bool(api and api._is_current_rpc_agent_set())


def init_and_shutdown() -> tuple[Callable[..., None], Callable[..., None]]:
    """Return `init_rpc` and `shutdown`. Call this only if RPC is available."""
    return _rpc.init_rpc, _rpc.shutdown


def forget_earlier_starts() -> None:
    """Reset the counters from which torch makes its keys in the store, and numbers its own gathers."""
    names.assign(_rpc, "_init_counter", 0)
    _rpc.api._all_gather_sequence_id.clear()
    _rpc.api._all_gather_sequence_id_to_states.clear()


def wait_for_all_workers(timeout: float) -> None:
    """Wait until every worker has called this. It is the first step of a graceful shutdown."""
    _rpc.api._wait_all_workers(timeout)


def join(timeout: float) -> None:
    """Wait until no worker has a call under way. It is the last wait of a graceful shutdown."""
    _rpc.api._get_current_rpc_agent().join(shutdown=True, timeout=timeout)


def has_no_calls_under_way() -> bool:
    """Whether all of this worker's own calls have returned."""
    metrics = _rpc.api._get_current_rpc_agent().get_metrics()
    return bool(metrics["agent.client_active_calls"] == "0")


def explain_refused_rrefs(explanation: str) -> None:
    """Reword the error for an RRef that comes from a worker other than its owner, after RPC has started again.

    torch binds its table of RRefs to a process's first agent, through which it would confirm such a one.
    """
    with patches.feature("advice on RRefs"):
        pickler = _rpc.internal._InternalRPCPickler
        original = pickler._py_rref_receiver

        @functools.wraps(original)
        def receive(_: type, fork_data: object) -> object:
            try:
                return original(fork_data)
            except RuntimeError as error:
                if "RPC is no longer running" not in str(error):
                    raise
                raise RuntimeError(explanation) from None

        patches.replace(pickler, "_py_rref_receiver", classmethod(receive))


def default_to_tcp() -> None:
    """Make TensorPipe use TCP unless the user chooses its transports.

    Options do not tell afterwards whether their transports were chosen, so this is decided as they are made.
    """
    options = _rpc.TensorPipeRpcBackendOptions
    original = options.__init__

    @functools.wraps(original)
    def initialise(self: Any, *, _transports: list[str] | None = None, **named: Any) -> None:
        original(self, _transports=_transports or ["uv"], **named)

    patches.replace(options, "__init__", initialise)
