"""Finds the receiver's own class for one that arrives by value, so that isinstance holds and nothing is rewritten."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbdist._protocol.facts import cell_label

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_CACHES = ("__slotnames__", "_abc_impl", "_value2member_map_")

_by_token: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakKeyDictionary[type, Identity] = weakref.WeakKeyDictionary()


class Identity(NamedTuple):
    token: str
    """cloudpickle's tracking id, which a class shares with its copies in other processes."""
    qualname: str
    definition: str


def identify(cls: type, token: str) -> Identity:
    """Return the identity under which a class is sent. A copy keeps the one with which it arrived."""
    _by_token[token] = cls
    return _copies.get(cls) or Identity(token, cls.__qualname__, _definition(cls))


def note_copy(cls: type, identity: Identity) -> None:
    _by_token[identity.token] = cls
    _copies[cls] = identity


def find(identity: Identity, namespace: Mapping[str, Any]) -> type | None:
    """Return the class itself, an earlier copy, or the one that the same cell has defined on this rank."""
    known = _by_token.get(identity.token)
    if known is not None:
        return known
    outer, *inner = identity.qualname.split(".")
    twin = namespace.get(outer)
    for name in inner:
        twin = getattr(twin, name, None)
    if isinstance(twin, type) and twin not in _copies and _definition(twin) == identity.definition:
        return twin
    return None


def _definition(cls: type) -> str:
    """Identify a class by where its methods stand in a distributed cell, or else by its code and attributes."""
    if cls.__module__ != "__main__":
        return f"{cls.__module__}.{cls.__qualname__}"
    attributes = {name: value for name, value in vars(cls).items() if name not in _CACHES}
    codes = [inspect.unwrap(value).__code__ for value in attributes.values() if _is_method(value)]
    places = sorted((code.co_filename, code.co_firstlineno) for code in codes if cell_label(code.co_filename))
    try:
        text = repr(places or ([(code.co_filename, code.co_code) for code in codes], attributes))
    except Exception:  # the user's __repr__
        text = str(id(cls))
    bases = [_definition(base) for base in cls.__bases__]
    return _ADDRESS.sub("", f"{cls.__qualname__}({bases}): {text}")


def _is_method(value: object) -> bool:
    return inspect.isfunction(value) and inspect.isfunction(inspect.unwrap(value))
