"""Checks the user's expressions and options for a cell in the notebook, where a mistake costs no rank anything."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterable

from nbdist._errors import OptionError
from nbdist._protocol.observations import CODES
from nbdist._protocol.profiles import HINT
from nbdist._protocol.verification import Verify

_MAX_WATCHED = 16


def check_expression(text: str) -> str:
    try:
        ast.parse(text.strip(), mode="eval")
    except (SyntaxError, ValueError) as error:
        raise OptionError(f"`{text}` is not an expression: {getattr(error, 'msg', error)}") from None
    return text


def describe_verification(step: str, against: str | None, label: str = "step", first_line: int = 1) -> Verify:
    """Tracebacks call the step `label`."""
    _check_step(step, "step(model, batch)")
    if against is not None:
        _check_step(against, "--against plain_step(plain_model, whole_batch)")
    return Verify(step, against, label, first_line)


def _check_step(text: object, example: str) -> None:
    if not isinstance(text, str):
        raise OptionError('give the step as text that the ranks can run, such as "step(model, batch)"')
    try:
        tree = ast.parse(textwrap.dedent(text))
        compile(tree, "<step>", "exec")
    except (SyntaxError, ValueError) as error:
        line = (getattr(error, "text", "") or text).strip()
        raise OptionError(f"`{line}` is not Python: {getattr(error, 'msg', error)}") from None
    match tree.body:
        case []:
            raise OptionError(f"give the code of a forward and backward pass, as in {example}")
        case [ast.Expr(ast.Name() | ast.Attribute() | ast.Constant())]:
            raise OptionError(f"`{text.strip()}` runs nothing. Write the call, without quotes, as in {example}")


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
