"""Checks the user's expressions and options for a cell in the notebook, where a mistake costs no rank anything."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from nbdist._errors import OptionError
from nbdist._protocol.observations import CODES
from nbdist._protocol.profiles import HINT

_MAX_WATCHED = 16


def check_expression(text: str) -> str:
    try:
        ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"`{text}` is not an expression: {getattr(error, 'msg', error)}") from None
    return text


def watched(expressions: str | Iterable[str]) -> tuple[str, ...]:
    texts = tuple(dict.fromkeys([expressions] if isinstance(expressions, str) else expressions))
    if len(texts) > _MAX_WATCHED:
        raise OptionError(f"a cell can watch at most {_MAX_WATCHED} expressions, not {len(texts)}")
    return tuple(map(check_expression, texts))


def ignored(codes: str | Iterable[str]) -> tuple[str, ...]:
    words = ",".join([codes] if isinstance(codes, str) else map(str, codes)).replace(",", " ").split()
    known = [*CODES, HINT]
    words = known if "all" in words else words
    if unknown := [word for word in words if word not in known]:
        raise OptionError(f"there is no warning {unknown[0]!r}. The codes are {', '.join(known)}, or all")
    return tuple(words)
