"""The handles that the user's asynchronous calls return, and whether the user waits for them."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from nbdist._process.frames import PACKAGE, is_user_frame, walk
from nbdist._process.local_variables import locals_of
from nbdist._torch import patches
from nbdist._torch.works import Work

_C10D_FILES = ("distributed/distributed_c10d.py", "distributed/c10d_logger.py")
_WAYS_TO_WAIT = ("wait", "is_completed", "get_future")


def is_users_asynchronous_call(caller: FrameType | None, device: str) -> bool:
    """Whether the operation that this frame issues gives its handle straight to the user's code."""
    inner = list(itertools.takewhile(lambda frame: not is_user_frame(frame), walk(caller)))
    if not all(map(_is_of_c10d_or_ours, inner)):
        return False
    functions = [frame for frame in inner if frame.f_code.co_filename.endswith(_C10D_FILES[0])]
    if not functions:
        return False
    called = functions[-1]
    if called.f_code.co_name == "batch_isend_irecv":
        return device == "cpu"  # on NCCL, all its operations share one handle
    return called.f_code.co_name in ("isend", "irecv") or bool(locals_of(called, ["async_op"]).get("async_op"))


@contextlib.contextmanager
def collecting_awaited() -> Iterator[dict[int, Any]]:
    """Give a dict that gains, by its id, each handle that code outside c10d waits for, or finds completed."""
    awaited: dict[int, Any] = {}

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def use(work: Any, *arguments: Any, **named: Any) -> Any:
            outcome = method(work, *arguments, **named)
            if outcome is not False and not _is_of_c10d_or_ours(sys._getframe(1)):
                awaited[id(work)] = work
            return outcome

        return use

    with contextlib.ExitStack() as stack:
        for name in _WAYS_TO_WAIT:
            stack.enter_context(patches.temporary("exercises", Work, name, noting(getattr(Work, name))))
        yield awaited


def _is_of_c10d_or_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.endswith(_C10D_FILES) or file.startswith(PACKAGE)
