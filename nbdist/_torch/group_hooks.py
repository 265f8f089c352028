"""The hooks that torch can put on a process group.

Since torch 2.14 some run around each operation, but only inside the dispatcher. All belong to the group or the backend
that runs the operation, which a healing replaces. So each is noted, and put on the replacement too.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbdist._torch import patches
from nbdist._torch.names import native

_METHODS = (
    "register_pre_hook",
    "register_post_hook",
    "register_abort_hook",
    "unregister_pre_hook",
    "unregister_post_hook",
    "unregister_abort_hook",
)
_ATTACHABLE = ("NanCheckHook", "FlightRecorderHook")

were_registered = False


@dataclass(eq=False)
class _Attachment:
    """One of torch's ready-made hooks, which `attach` returns."""

    attach: Callable[[Any], Any]
    original: Callable[[], Any]
    """Returns the user's object, or None once that has gone and has taken the hook with it."""
    copy: Any = None
    """The same hook on the replacement."""


class _Hooks:
    """Those of one group."""

    def __init__(self) -> None:
        self.replacement: Any = None
        self.registered: dict[tuple[str, int], Callable[[Any], object]] = {}
        """By the method and the hook's id: a function that puts the hook on a group."""
        self.attached: list[_Attachment] = []


_hooks: weakref.WeakKeyDictionary[Any, _Hooks] = weakref.WeakKeyDictionary()


def follow() -> None:
    c10d = native._distributed_c10d
    for name in _METHODS:
        if hasattr(c10d.ProcessGroup, name):
            patches.replace(c10d.ProcessGroup, name, _noting(name, getattr(c10d.ProcessGroup, name)))
    for name in _ATTACHABLE:
        if kind := getattr(c10d, name, None):
            patches.replace(kind, "attach", staticmethod(_noting_attach(kind.attach, name == "NanCheckHook")))
            patches.replace(kind, "remove", _noting_remove(kind.remove))


def move(group: Any, replacement: Any) -> None:
    """Put the group's hooks on the replacement, and pass all later changes on to it."""
    hooks = _hooks.setdefault(group, _Hooks())
    hooks.replacement = replacement
    for register in hooks.registered.values():
        register(replacement)
    for attachment in hooks.attached:
        attachment.copy = attachment.attach(replacement)


def _noting(name: str, original: Callable[..., None]) -> Callable[..., None]:
    def method(group: Any, hook_id: int, *hook: Any, **named: Any) -> None:
        global were_registered
        were_registered = True

        def apply(target: Any) -> None:
            original(target, hook_id, *hook, **named)

        hooks = _hooks.setdefault(group, _Hooks())
        apply(group if hooks.replacement is None else hooks.replacement)
        if name.startswith("un"):
            hooks.registered.pop((name.removeprefix("un"), hook_id), None)
        else:
            hooks.registered[name, hook_id] = apply

    return method


def _noting_attach(original: Callable[[Any], Any], is_owned_by_the_group: bool) -> Callable[[Any], Any]:
    def attach(pg: Any) -> Any:
        global were_registered
        were_registered = True
        hook = original(pg)
        hooks = _hooks.setdefault(pg, _Hooks())
        if is_owned_by_the_group:
            attachment = _Attachment(original, lambda: hook)
        else:  # it ends with the user's object
            attachment = _Attachment(original, weakref.ref(hook))
            weakref.finalize(hook, _detach, hooks, attachment).atexit = False
        if hooks.replacement is not None:
            attachment.copy = original(hooks.replacement)
        hooks.attached.append(attachment)
        return hook

    return attach


def _noting_remove(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def remove(hook: Any) -> None:
        original(hook)
        for hooks in list(_hooks.values()):
            for attachment in list(hooks.attached):
                if attachment.original() is hook:
                    _detach(hooks, attachment)

    return remove


def _detach(hooks: _Hooks, attachment: _Attachment) -> None:
    with contextlib.suppress(ValueError):  # it was removed before it was dropped
        hooks.attached.remove(attachment)
    if attachment.copy is not None:
        attachment.copy.remove()
        attachment.copy = None
