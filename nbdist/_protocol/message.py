"""`@message` is `@dataclass(frozen=True)` at a quarter of the cost to define, and frozen only for the type checker.

A dataclass compiles six methods. Before a pool starts, four processes define some 200 messages, in turn.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, TypeVar

_Class = TypeVar("_Class", bound=type)

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
    def message(cls: _Class) -> _Class: ...

else:

    def message(cls: _Class) -> _Class:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work one out
        cls.__eq__, cls.__hash__, cls.__repr__ = _equals, _hash, _describe
        return dataclasses.dataclass(cls, eq=False, repr=False)


def _values(self: Any) -> tuple[object, ...]:
    return tuple(getattr(self, field.name) for field in dataclasses.fields(self) if field.compare)


def _equals(self: Any, other: object) -> bool:
    return type(other) is type(self) and _values(self) == _values(other)


def _hash(self: Any) -> int:
    return hash(_values(self))


def _describe(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__name__}({', '.join(shown)})"
