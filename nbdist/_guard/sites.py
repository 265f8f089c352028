"""Who issued an operation: the user's line, and the library feature in between."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import CodeType, FrameType

from nbdist._guard.frames import is_user_file
from nbdist._protocol import facts

_USER, _C10D, _DDP, _AUTOGRAD = "user", "c10d", "ddp", "autograd"
_ROLES = {
    "torch/distributed/distributed_c10d.py": _C10D,
    "torch/nn/parallel/distributed.py": _DDP,
    "torch/distributed/utils.py": _DDP,
    "torch/autograd/graph.py": _AUTOGRAD,
    "torch/distributed/fsdp/": facts.FSDP,
    "torch/distributed/checkpoint/": facts.CHECKPOINT,
    "torch/distributed/pipelining/": facts.PIPELINE,
    "torch/distributed/optim/zero_redundancy_optimizer.py": facts.ZERO,
    "torch/distributed/tensor/": facts.DTENSOR,
}
_BUFFER_FUNCTIONS = ("_distributed_broadcast_coalesced", "_check_and_sync_module_buffers")
_MAIN_THREAD = threading.main_thread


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
    if caller is None:  # autograd's thread for a GPU: the line is the one that called backward
        main = sys._current_frames().get(_MAIN_THREAD().ident or 0)
        code, line, _, _ = locate(main) if main else (None, 0, "", False)
        return code, line, facts.DDP_GRADIENTS, True
    first = _role(caller.f_code.co_filename)
    via = facts.DDP_GRADIENTS if first is _AUTOGRAD else ""
    frame: FrameType | None = caller
    while frame is not None:
        code = frame.f_code
        role = _role(code.co_filename)
        if role is _USER:
            return code, frame.f_lineno, via, first is _AUTOGRAD or first is _DDP
        if role is _C10D:
            via = via or (code.co_name if "_object" in code.co_name else "")
        elif role is _DDP:
            via = via or (facts.DDP_BUFFERS if code.co_name in _BUFFER_FUNCTIONS else facts.DDP_SETUP)
        elif role is facts.DTENSOR:
            via = facts.FULL_TENSOR if code.co_name == "full_tensor" else via or role
        elif role is facts.CHECKPOINT:
            via = role
        elif role and role is not _AUTOGRAD:
            via = role if not via or "_object" in via else via
        frame = frame.f_back
    return None, 0, via, first is _AUTOGRAD or first is _DDP
