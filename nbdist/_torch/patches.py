"""Makes patches and keeps their record. Each belongs to one of the features in `table.py`.

A feature is installed whole or not at all, so a library that has moved a name costs that feature and no more.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

_installed: list[str] = []
_failed: dict[str, str] = {}
_open: list[list[Callable[[], object]]] = []
"""For each feature that is being installed, the calls that undo its patches. The innermost is last."""


@contextlib.contextmanager
def feature(name: str) -> Iterator[None]:
    """Install the block's patches as one feature. If the block raises, they are undone and the error is recorded.

    A feature is also rolled back with any feature that encloses it.
    """
    undos: list[Callable[[], object]] = []
    _open.append(undos)
    try:
        yield
    except Exception as error:
        note_failure(name, error)
        for undo in reversed(undos):
            with contextlib.suppress(Exception):  # one that fails must not keep the other patches in place
                undo()
        return
    finally:
        _open.pop()
    _failed.pop(name, None)
    if name not in _installed:
        _installed.append(name)
        undos.append(partial(_installed.remove, name))
    for undo in undos:
        on_rollback(undo)


def note_failure(name: str, error: Exception) -> None:
    """Record that a feature failed to install, or that a patch failed while running and spared the user's code."""
    _failed[name] = f"{type(error).__name__}: {error}"


def replace(owner: object, attribute: str, new: object) -> None:
    """Replace an attribute. Raise if it is gone, since a patch that nothing calls would fail silently."""
    old = getattr(owner, attribute)
    own = getattr(owner, "__dict__", {attribute: old})  # getattr would unwrap a static method or a descriptor
    undo = partial(setattr, owner, attribute, own[attribute]) if attribute in own else None
    setattr(owner, attribute, new)
    on_rollback(undo or partial(_uncover, owner, attribute, old))


@contextlib.contextmanager
def temporary(owner: object, attribute: str, new: object) -> Iterator[None]:
    """Replace a non-inherited attribute within the block. If it is patched again meanwhile, that patch stays."""
    old = vars(owner)[attribute]
    setattr(owner, attribute, new)
    try:
        yield
    finally:
        if vars(owner).get(attribute) is new:
            setattr(owner, attribute, old)


def on_rollback(undo: Callable[[], object]) -> None:
    """Register how to undo a patch that is not an attribute, such as a hook or a kernel."""
    if _open:
        _open[-1].append(undo)


def installed() -> list[str]:
    return list(_installed)


def failed() -> dict[str, str]:
    """Return each feature that was rolled back or failed while running, with the reason."""
    return dict(_failed)


def _uncover(owner: object, attribute: str, old: object) -> None:
    """Undo the patch of an attribute whose old value was inherited, or came from a property."""
    if attribute in vars(owner):
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, old)
