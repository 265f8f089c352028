"""Who issued an operation: the user's line, and the library feature in between."""

from __future__ import annotations

import os
from types import CodeType, FrameType

from nbdist._process import stack_copies
from nbdist._process.frames import is_user_file
from nbdist._process.threads import main_thread_id
from nbdist._protocol import facts

_USER = "user"
_C10D = "c10d"
_DDP = "ddp"
_AUTOGRAD = "autograd"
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
_FOR_OBJECTS = "_object"  # as in all_gather_object and broadcast_object_list
_MAX_FILES = 4096


class _Roles(dict[str, str]):
    """For each file, what its code is to an operation, or "" for any other library."""

    def __missing__(self, file: str) -> str:
        if len(self) >= _MAX_FILES:
            self.clear()
        path = file.replace(os.sep, "/")
        role = next((role for part, role in _ROLES.items() if part in path), "")
        if not role and is_user_file(file):
            role = _USER
        self[file] = role
        return role


_roles = _Roles()


def forget_roles() -> None:
    _roles.clear()


def locate(caller: FrameType | None) -> tuple[CodeType | None, int, str]:
    """Return the user's code and line, and the feature that has issued the call."""
    frame, issuer, _ = find_issuer(caller)
    if frame is None:
        return None, 0, issuer
    return frame.f_code, frame.f_lineno, issuer


def find_issuer(caller: FrameType | None) -> tuple[FrameType | None, str, bool]:
    """Return the user's innermost frame, the feature that has issued the call, and whether DDP's native code made it.

    Native code waits where Python cannot see or interrupt it, so the tap waits in its place.
    """
    if caller is None:
        return _users_frame_of_backward(), facts.DDP_GRADIENTS, True
    first_role = _roles[caller.f_code.co_filename]
    is_native = first_role is _AUTOGRAD or first_role is _DDP
    issuer = facts.DDP_GRADIENTS if first_role is _AUTOGRAD else ""
    # This runs for every operation, from the caller outwards. As a rule the innermost feature counts. An outer one
    # takes its place where users know the operation by that one: join() around DDP's set-up, full_tensor() or a
    # checkpoint around anything, and any library around its own collectives of objects.
    frame: FrameType | None = caller
    while frame is not None:
        code = frame.f_code
        role = _roles[code.co_filename]
        if role is _USER:
            return frame, issuer, is_native
        if not role:
            pass
        elif role is _C10D:
            if not issuer and _FOR_OBJECTS in code.co_name:
                issuer = code.co_name
        elif role is _DDP:
            if not issuer and frame is caller and code.co_name in _REBUILDING_FUNCTIONS:
                issuer = facts.DDP_REBUILD
            elif not issuer:
                issuer = _DDP_FUNCTIONS.get(code.co_name, facts.DDP_SETUP)
        elif role is facts.DDP_JOIN:
            if issuer in ("", facts.DDP_SETUP):
                issuer = role
        elif role is facts.DTENSOR:
            if code.co_name == "full_tensor":
                issuer = facts.FULL_TENSOR
            elif not issuer:
                issuer = role
        elif role is facts.CHECKPOINT or (role is not _AUTOGRAD and (not issuer or _FOR_OBJECTS in issuer)):
            issuer = role
        frame = frame.f_back
    return None, issuer, is_native


def is_plain_call(caller: FrameType | None) -> bool:
    """Whether an operation comes from a function such as dist.all_reduce, and not from a compiled graph."""
    return caller is not None and _roles[caller.f_code.co_filename] is _C10D


def is_for_objects(issuer: str) -> bool:
    return _FOR_OBJECTS in issuer


def _users_frame_of_backward() -> FrameType | None:
    """Place a call on autograd's thread for a GPU, which has no frames, at the main thread's call of backward."""
    main = stack_copies.innermost(main_thread_id())
    return None if main is None else find_issuer(main)[0]
