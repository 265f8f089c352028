"""Reads lines that hold Python expressions, whose quotes, spaces and braces a shell's rules would spoil."""

from __future__ import annotations

import ast
import re

from nbdist._errors import OptionError

_LIST = r"""\[[-\d,\s]+\]|\d[-\d,]*(?:\s+\d[-\d,]*(?=\s|$|["']))*"""
_RANKS = rf"""(?:-r\s*|--ranks[\s=]+)(?P<quote>["']?)(?P<ranks>{_LIST})(?P=quote)"""
_LEADING_RANKS = re.compile(rf"{_RANKS}\s+(?P<rest>\S.*)", re.DOTALL)
_TRAILING_RANKS = re.compile(rf"(?P<rest>.*?)\s+{_RANKS}\s*(#.*)?", re.DOTALL)
_TARGET = re.compile(r"(?:^|(?<=[\s,]))([^\W\d]\w*)\s*=(?!=)")
_BEFORE_ANOTHER_VALUE = re.compile(r"\s+(?=[^\W\d]|\{)")


def split_off_ranks(line: str) -> tuple[str, str | None]:
    """`-r` comes first or last. In `-r 0 1 + x` the 1 belongs to the expression."""
    line = line.strip()
    if match := _LEADING_RANKS.fullmatch(line):
        ranks = match["ranks"]
        rest = match["rest"]
        earlier, _, last = ranks.rpartition(" ")
        if earlier and rest[0] in "+-*/<>=%" and not ranks.startswith("["):
            return f"{last} {rest}", earlier
        return rest, ranks
    match = _TRAILING_RANKS.fullmatch(line)
    return (match["rest"], match["ranks"]) if match else (line, None)


def with_commas(text: str) -> str:
    """Make `model optimizer` the expression `model, optimizer`. Any other text stays as it is."""
    values = []
    rest = text.strip()
    while not _is_expression(rest):
        ends = [gap.start() for gap in _BEFORE_ANOTHER_VALUE.finditer(rest) if _is_expression(rest[: gap.start()])]
        if not ends:
            return text
        values.append(rest[: ends[-1]].removesuffix(","))
        rest = rest[ends[-1] :].lstrip()
    return ", ".join([*values, rest])


def has_assignment(line: str) -> bool:
    return bool(_TARGET.search(re.sub(r"--\w+=|#.*", " ", line)))


def assignments(text: str) -> dict[str, str]:
    """`loss tail=losses[-3:]` gives each name its expression. A bare name stands for itself."""
    starts = list(_TARGET.finditer(text))
    if not starts:
        raise OptionError(f"cannot read {text!r}: write NAME=EXPRESSION")
    found = {name: name for name in text[: starts[0].start()].replace(",", " ").split()}
    if odd := [name for name in found if not name.isidentifier()]:
        raise OptionError(f"{odd[0]!r} is not a variable's name: write NAME={odd[0]}")
    current = starts[0]
    for following in (*starts[1:], None):  # one inside a call or a string leaves what comes before it incomplete
        expression = text[current.end() : following.start() if following else None].strip().removesuffix(",")
        if following is None or _is_expression(expression):
            found[current[1]] = expression
            current = following or current
    return found


def _is_expression(text: str) -> bool:
    try:
        ast.parse(text, mode="eval")
    except SyntaxError:
        return False
    return True
