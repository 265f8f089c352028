"""What the user's own collectives are of, as far as the source and the loop's keys tell."""

from __future__ import annotations

import ast
import collections
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from nbdist._guard.frames import is_user_file, make_frame
from nbdist._guard.local_variables import locals_of
from nbdist._guard.records import Record
from nbdist._protocol.observations import Call, Collective, Collectives

_COMPARED = frozenset(("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter"))
_CALLS_OF_A_LINE = 24
_MOST_CALLS = 256
_MOST_FRAMES = 3
_LONGEST_TEXT = 120


class _Statement(NamedTuple):
    text: str
    loop_variables: tuple[str, ...]
    branches: tuple[tuple[int, bool], ...]


class Meanings:
    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[CodeType | None, int]] = collections.Counter()
        self._seen: list[Collective] = []

    def is_wanted(self, record: Record) -> bool:
        self._counts[line := (record.code, record.line)] += 1
        return self._counts[line] <= _CALLS_OF_A_LINE and len(self._seen) < _MOST_CALLS and record.name in _COMPARED

    def add(self, record: Record, frame: FrameType | None) -> None:
        calls: list[Call] = []
        while frame is not None and len(calls) < _MOST_FRAMES:
            code = frame.f_code
            if is_user_file(code.co_filename) and (statement := _statement(code, frame.f_lineno)):
                own = locals_of(frame, names := statement.loop_variables)
                values = (own.get(name, frame.f_globals.get(name)) for name in names)
                keys = tuple(value[:_LONGEST_TEXT] for value in values if type(value) is str)
                place = make_frame(code.co_filename, frame.f_lineno, "").place
                calls.append(Call(statement.text, keys, place, statement.branches))
            frame = frame.f_back
        if calls and len(record.channel.members) > 1:
            self._seen.append(Collective(record.channel.name, record.seq, record.name, record.root, tuple(calls)))

    def facts(self) -> Iterator[Collectives]:
        if len(self._seen) > 1:
            yield Collectives(tuple(self._seen))


@functools.lru_cache(maxsize=1024)
def _statement(code: CodeType, line: int) -> _Statement | None:
    """The innermost one on that line, with the variables of its nearest loop, and the branches that lead to it."""
    node, variables, branches = (
        _parse(tuple(linecache.getlines(code.co_filename))),
        tuple[str, ...](),
        list[tuple[int, bool]](),
    )
    while node is not None and (inner := _child_at(node, line)) is not None:
        if isinstance(node, ast.For):
            variables = _keys_of(node)
        elif isinstance(node, ast.FunctionDef):
            variables, branches = (), []
        elif isinstance(node, ast.If):
            branches.append((node.lineno, inner in node.body))
        node = inner
    if not isinstance(node, ast.stmt):
        return None
    return _Statement(ast.unparse(node).partition("\n")[0][:_LONGEST_TEXT], variables, tuple(branches))


def _keys_of(loop: ast.For) -> tuple[str, ...]:
    """Its variables that may name a value: one that comes with it, as from items(), or that it looks up."""
    names = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)]
    indices = {
        each.slice.id for each in ast.walk(loop) if isinstance(each, ast.Subscript) and isinstance(each.slice, ast.Name)
    }
    comes_with_values = ".items()" in (source := ast.unparse(loop.iter)) or ".named_" in source
    return tuple(name for name in names if comes_with_values or name in indices)


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    """None also where the line has several, as in `f(x); g(y)`."""
    children = [each for each in ast.iter_child_nodes(node) if isinstance(each, (ast.stmt, ast.ExceptHandler))]
    found = [each for each in children if each.lineno <= line <= (each.end_lineno or each.lineno)]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=16)
def _parse(lines: tuple[str, ...]) -> ast.AST | None:
    try:
        return ast.parse("".join(lines))
    except (SyntaxError, ValueError):  # a cell with a magic
        return None
