"""Assigns transferred values, and tells a namespace's own variables from those that only came along.

A global "comes along" when it is sent only because a transferred function uses it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from nbdist._transport.values import Arrival, checksum

# Kept in the namespace, so that %reset forgets it. It holds ids, since references would keep memory after a `del`.
_CAME_ALONG = "__nbdist_came_along__"


def is_bound(namespace: Mapping[str, Any], name: str) -> bool:
    """Whether the name is defined, and is not the very object that came along."""
    address, _ = namespace.get(_CAME_ALONG, {}).get(name, (None, None))
    return name in namespace and id(namespace[name]) != address


def is_own(namespace: Mapping[str, Any], name: str) -> bool:
    """Whether the name was bound here, or came along and was then changed in place, as a model is by training."""
    if is_bound(namespace, name):
        return True
    return name in namespace and namespace[_CAME_ALONG][name][1] != checksum(namespace[name], namespace)


def own_variables(namespace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in list(namespace.items()) if is_own(namespace, name)}


def signatures(values: Mapping[str, Any]) -> dict[str, str | None]:
    """Return texts that are equal in two processes only for equal values. Imports and small constants have one."""
    return {name: _signature(value) for name, value in values.items()}


def _signature(value: Any) -> str | None:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if issubclass(kind, (type, FunctionType, BuiltinFunctionType)):
        is_import = value.__module__ != "__main__" and "<" not in value.__qualname__
        return f"{value.__module__}:{value.__qualname__}" if is_import else None
    is_small = (kind is str and len(value) < 200) or (kind is int and value.bit_length() < 200)
    return repr(value) if is_small or kind in (float, bool, type(None)) else None


def assign(arrival: Arrival, namespace: dict[str, Any], undo: contextlib.ExitStack) -> list[str]:
    """Assign what has arrived, and return the globals that came along and are new or refreshed. `undo` reverts it."""
    records = {name: record for name, record in namespace.get(_CAME_ALONG, {}).items() if name not in arrival.values}
    refreshed = (value for name, value in arrival.brought.items() if name in namespace)
    update_classes(arrival, [*arrival.values.values(), *refreshed], undo)
    fresh = {}
    for name, value in arrival.brought.items():
        digest = checksum(value, namespace) or b""
        # An equal copy must not replace the one that an optimizer, say, already points at.
        if name not in namespace or name not in records or records[name][1] != digest:
            fresh[name] = value
            records[name] = (id(value), digest)
    changes = fresh | arrival.values
    if records or _CAME_ALONG in namespace:
        changes[_CAME_ALONG] = records
    undo.callback(namespace.update, {name: namespace[name] for name in changes if name in namespace})
    for name in changes.keys() - namespace.keys():
        undo.callback(namespace.pop, name, None)
    namespace.update(changes)
    return list(fresh)


def update_classes(arrival: Arrival, values: Iterable[Any], undo: contextlib.ExitStack) -> None:
    """Give the sender's attributes to the classes that are themselves among the values, not to those of instances."""
    for value in values:
        if issubclass(type(value), type) and value in arrival.class_updates:
            undo.callback(_restore_class, value, dict(vars(value)))
            arrival.class_updates[value]()


def _restore_class(cls: type, attributes: Mapping[str, Any]) -> None:
    for name in vars(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if name not in vars(cls) or vars(cls)[name] is not value:
            setattr(cls, name, value)
