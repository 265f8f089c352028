"""Notices the hooks that torch 2.14 can put on a process group. They run only inside the dispatcher."""

from __future__ import annotations

from typing import Any

from nbdist._torch import patches
from nbdist._torch.names import native

_REGISTRATIONS = (
    ("ProcessGroup", "register_pre_hook"),
    ("ProcessGroup", "register_post_hook"),
    ("NanCheckHook", "attach"),
    ("FlightRecorderHook", "attach"),
)

were_registered = False


def follow() -> None:
    for class_name, name in _REGISTRATIONS:
        owner = getattr(native._distributed_c10d, class_name, None)
        if hasattr(owner, name):
            patches.replace(owner, name, _noting(getattr(owner, name)))


def _noting(original: Any) -> Any:
    def register(*arguments: Any, **named: Any) -> Any:
        global were_registered
        were_registered = True
        return original(*arguments, **named)

    return register
