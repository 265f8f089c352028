"""Who issued an operation: the user's line, and the library feature in between."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import CodeType, FrameType

from nbdist._process.frames import is_user_file
from nbdist._protocol import facts

_USER, _C10D, _DDP, _AUTOGRAD = "user", "c10d", "ddp", "autograd"
_ROLES = {
    "torch/distributed/distributed_c10d.py": _C10D,
    "torch/nn/parallel/distributed.py": _DDP,
    "torch/distributed/utils.py": _DDP,
    "torch/distributed/algorithms/join.py": facts.DDP_JOIN,
    "torch/autograd/graph.py": _AUTOGRAD,
    "torch/distributed/fsdp/": facts.FSDP,
    "torch/distributed/checkpoint/": facts.CHECKPOINT,
    "torch/distributed/pipelining/": facts.PIPELINE,
    "torch/distributed/optim/zero_redundancy_optimizer.py": facts.ZERO,
    "torch/distributed/tensor/": facts.DTENSOR,
}
_DDP_FUNCTIONS = {
    "_distributed_broadcast_coalesced": facts.DDP_BUFFERS,
    "_check_and_sync_module_buffers": facts.DDP_BUFFERS,
    "_check_global_requires_backward_grad_sync": facts.DDP_JOIN,
}
_REBUILDING_FUNCTIONS = ("_pre_forward", "main_hook")  # the only native call of theirs that communicates


@functools.lru_cache(maxsize=4096)
def _role(file: str) -> str:
    path = file.replace(os.sep, "/")
    return next((role for part, role in _ROLES.items() if part in path), _USER if is_user_file(file) else "")


def forget_roles() -> None:
    _role.cache_clear()


def locate(caller: FrameType | None) -> tuple[CodeType | None, int, str, bool]:
    """The user's code and line, the feature, and whether DDP's native code made the call.

    Native code waits where Python cannot see or interrupt it, so the tap waits in its place.
    """
    if caller is None:  # on autograd's thread for a GPU, use the line that called backward
        main = sys._current_frames().get(threading.main_thread().ident or 0)
        code, line, _, _ = locate(main) if main else (None, 0, "", False)
        return code, line, facts.DDP_GRADIENTS, True
    first = _role(caller.f_code.co_filename)
    issuer = facts.DDP_GRADIENTS if first is _AUTOGRAD else ""
    frame: FrameType | None = caller
    while frame is not None:
        code = frame.f_code
        role = _role(code.co_filename)
        if role is _USER:
            return code, frame.f_lineno, issuer, first is _AUTOGRAD or first is _DDP
        if role is _C10D:
            issuer = issuer or (code.co_name if "_object" in code.co_name else "")
        elif role is _DDP:
            rebuilds = frame is caller and code.co_name in _REBUILDING_FUNCTIONS
            issuer = issuer or (facts.DDP_REBUILD if rebuilds else _DDP_FUNCTIONS.get(code.co_name, facts.DDP_SETUP))
        elif role is facts.DDP_JOIN:
            issuer = role if issuer in ("", facts.DDP_SETUP) else issuer
        elif role is facts.DTENSOR:
            issuer = facts.FULL_TENSOR if code.co_name == "full_tensor" else issuer or role
        elif role is facts.CHECKPOINT:
            issuer = role
        elif role and role is not _AUTOGRAD:
            issuer = role if not issuer or "_object" in issuer else issuer
        frame = frame.f_back
    return None, 0, issuer, first is _AUTOGRAD or first is _DDP
