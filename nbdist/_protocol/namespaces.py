"""Assigns what has arrived, and tells a namespace's own variables from those that only came along with code."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from nbdist._protocol.values import Arrival, checksum

BOUND_NAMES = ("rank", "world_size", "local_rank", "device", "gpu_id")
"""Each rank has its own."""

# Kept in the namespace, so that %reset forgets it. It holds ids, since references would keep memory after a `del`.
_CAME_ALONG = "__nbdist_came_along__"


def is_own(namespace: Mapping[str, Any], name: str) -> bool:
    """It is defined, and is not the very object that came along."""
    address, _ = namespace.get(_CAME_ALONG, {}).get(name, (None, None))
    return name in namespace and id(namespace[name]) != address


def own_names(namespace: Mapping[str, Any]) -> frozenset[str]:
    """Also of what came along and was then changed in place, such as a model that has been trained."""
    untouched = {
        name
        for name, (_, arrived) in namespace.get(_CAME_ALONG, {}).items()
        if name in namespace and not is_own(namespace, name) and arrived == checksum(namespace[name], namespace)
    }
    return frozenset(namespace.keys() - untouched)


def assign(arrival: Arrival, namespace: dict[str, Any], undo: contextlib.ExitStack) -> list[str]:
    """Closing `undo` takes it back. Returns the globals that came along and are new or refreshed."""
    records = {name: record for name, record in namespace.get(_CAME_ALONG, {}).items() if name not in arrival.values}
    for value in (*arrival.values.values(), *(v for name, v in arrival.brought.items() if name in namespace)):
        if isinstance(value, type) and value in arrival.class_updates:  # the class itself is meant, not an instance
            undo.callback(_restore_class, value, dict(vars(value)))
            arrival.class_updates[value]()
    fresh = {}
    for name, value in arrival.brought.items():
        digest = checksum(value, namespace) or b""
        # An equal copy must not replace the one that an optimizer, say, already points at.
        if name not in namespace or name not in records or records[name][1] != digest:
            fresh[name], records[name] = value, (id(value), digest)
    changes = {**fresh, **arrival.values, **({_CAME_ALONG: records} if records or _CAME_ALONG in namespace else {})}
    undo.callback(namespace.update, {name: namespace[name] for name in changes if name in namespace})
    for name in changes.keys() - namespace.keys():
        undo.callback(namespace.pop, name, None)
    namespace.update(changes)
    return list(fresh)


def _restore_class(cls: type, attributes: Mapping[str, Any]) -> None:
    for name in vars(cls).keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if name not in vars(cls) or vars(cls)[name] is not value:
            setattr(cls, name, value)
