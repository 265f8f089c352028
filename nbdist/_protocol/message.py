"""`@message` defines every class of data in this package.

It is `@dataclass(frozen=True)` at a quarter of the cost to define, and frozen only for the type checker. A dataclass
compiles six methods, and the four processes of a pool's start each define up to 250 classes. On Python 3.11, plain
dataclasses took 0.2 s more of CPU time, in a start of 2.2 s.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

_Class = TypeVar("_Class", bound=type)


class UnknownMessageError(Exception):
    """A process was sent something that it has no case for. Whoever has asked gets the text."""


def unknown(received: NoReturn) -> UnknownMessageError:
    """Return the error for the last case of a `match`. As with `assert_never`, mypy rejects a call that can happen."""
    name = type(received).__name__
    return UnknownMessageError(f"nbdist does not know the request {name}. Use the same release of it everywhere")


if TYPE_CHECKING:
    from typing_extensions import dataclass_transform

    @dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
    def message(cls: _Class) -> _Class: ...

else:

    def message(cls: _Class) -> _Class:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work one out
        dataclasses.dataclass(cls, eq=False, repr=False)
        values = _getter([field.name for field in dataclasses.fields(cls) if field.compare])

        def equals(self: Any, other: object) -> bool:
            return values(self) == values(other) if type(other) is type(self) else NotImplemented

        cls.__eq__ = equals
        cls.__hash__ = lambda self: hash(values(self))
        cls.__repr__ = _describe
        return cls


def _getter(names: Sequence[str]) -> Callable[[Any], tuple[object, ...]]:
    """Return a function that gives these attributes as a tuple, which `attrgetter` does only for two or more."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return lambda self: tuple(getattr(self, name) for name in names)


def _describe(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__name__}({', '.join(shown)})"
