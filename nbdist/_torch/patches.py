"""Makes patches, and keeps their record. Each belongs to one of the features in `table.py`.

A feature is installed whole or not at all, so a library that has moved a name costs that feature and no more.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from nbdist._process import log


@dataclass
class _Installation:
    feature: str
    undos: list[Callable[[], object]] = field(default_factory=list)


_installed: list[str] = []
_failed: dict[str, str] = {}
_replaced: set[tuple[str, str]] = set()
_under_way: list[_Installation] = []
"""The features that are being installed. The innermost is last."""


@contextlib.contextmanager
def feature(name: str) -> Iterator[None]:
    """Install the block's patches as one feature. If the block raises, they are undone and the error is recorded.

    A feature is also rolled back with any feature that encloses it.
    """
    installation = _Installation(name)
    _under_way.append(installation)
    try:
        yield
    except Exception as error:
        note_failure(name, error)
        for undo in reversed(installation.undos):
            with log.swallowing(f"undo a patch of {name}"):  # the other patches must go all the same
                undo()
        return
    finally:
        _under_way.pop()
    _failed.pop(name, None)
    if name not in _installed:
        _installed.append(name)
        installation.undos.append(partial(_installed.remove, name))
    for undo in installation.undos:
        on_rollback(undo)


def note_failure(name: str, error: Exception) -> None:
    """Record that a feature could not be installed, or that its patch has met a name that has moved."""
    log.logger.error("The patch %s failed", name, exc_info=error)
    _failed[name] = f"{type(error).__name__}: {error}"


def replace(owner: object, attribute: str, new: object) -> None:
    """Replace an attribute, as part of the feature that is being installed.

    Raise if the attribute is gone, since a patch that nothing calls would fail silently.
    """
    old = getattr(owner, attribute)
    own = getattr(owner, "__dict__", {attribute: old})
    if attribute in own:
        undo = partial(setattr, owner, attribute, own[attribute])  # `old` has lost a static method's wrapper
    else:
        undo = partial(_uncover, owner, attribute, old)
    setattr(owner, attribute, new)
    on_rollback(undo)
    _replaced.add((_under_way[-1].feature, attribute))


@contextlib.contextmanager
def temporary(feature: str, owner: object, attribute: str, new: object) -> Iterator[None]:
    """Replace a non-inherited attribute within the block. If it is patched again meanwhile, that patch stays."""
    old = vars(owner)[attribute]
    setattr(owner, attribute, new)
    _replaced.add((feature, attribute))
    try:
        yield
    finally:
        if vars(owner).get(attribute) is new:
            setattr(owner, attribute, old)


def on_rollback(undo: Callable[[], object]) -> None:
    """Register how to undo a patch that is not an attribute, such as a hook or a kernel."""
    if _under_way:
        _under_way[-1].undos.append(undo)


def installed() -> list[str]:
    return list(_installed)


def failed() -> dict[str, str]:
    """Return each feature that was rolled back or failed while running, with the reason."""
    return dict(_failed)


def replaced() -> set[tuple[str, str]]:
    """Return the feature and the attribute of each replacement that this process has ever made."""
    return set(_replaced)


def _uncover(owner: object, attribute: str, old: object) -> None:
    """Undo the patch of an attribute whose old value was inherited, or came from a property."""
    if attribute in vars(owner):
        delattr(owner, attribute)
    else:
        setattr(owner, attribute, old)
