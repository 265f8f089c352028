"""Records what each of the user's collectives is about: its statement, and the keys of the loop around it."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from nbdist._guard.records import Record
from nbdist._process.frames import is_user_file, make_frame
from nbdist._process.local_variables import locals_of
from nbdist._protocol.observations import Call, Collective, Collectives

_COMPARED = frozenset(("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "reduce_scatter"))
_CALLS_OF_A_LINE = 24
_MAX_CALLS = 256
_MAX_FRAMES = 3
_LONGEST_TEXT = 120


class _Loop(NamedTuple):
    keys: tuple[str, ...] = ()
    """The loop variables that may name a value: those from items() or named_*(), or those used as a subscript."""
    values: tuple[str, str] | tuple[()] = ()
    """The two names in `for value in table.values()`."""

    def keys_in(self, frame: FrameType) -> tuple[str, ...]:
        own = locals_of(frame, names := (*self.keys, *self.values))
        found = [own.get(name, frame.f_globals.get(name)) for name in names]
        if self.values and isinstance(found[1], dict):
            found = [key for key, value in found[1].items() if value is found[0]][:1]
        return tuple(key[:_LONGEST_TEXT] for key in found if type(key) is str)


class _Statement(NamedTuple):
    text: str
    loop: _Loop
    branches: tuple[tuple[int, bool], ...]


class CollectiveCallSites:
    def __init__(self) -> None:
        self._counts: dict[tuple[CodeType | None, int], int] = {}
        self._seen: list[Collective] = []

    def is_wanted(self, record: Record) -> bool:
        if record.name not in _COMPARED or len(self._seen) >= _MAX_CALLS:
            return False
        line = record.code, record.line
        count = self._counts[line] = self._counts.get(line, 0) + 1
        return count <= _CALLS_OF_A_LINE

    def add(self, record: Record, frame: FrameType | None) -> None:
        calls: list[Call] = []
        while frame is not None and len(calls) < _MAX_FRAMES:
            code = frame.f_code
            if is_user_file(code.co_filename) and (statement := _statement(code, frame.f_lineno)):
                place = make_frame(code.co_filename, frame.f_lineno, "").place
                calls.append(Call(statement.text, statement.loop.keys_in(frame), place, statement.branches))
            frame = frame.f_back
        if calls and len(record.channel.members) > 1:
            self._seen.append(Collective(record.channel.name, record.seq, record.name, record.root, tuple(calls)))

    def facts(self) -> Iterator[Collectives]:
        if len(self._seen) > 1:
            yield Collectives(tuple(self._seen))


@functools.lru_cache(maxsize=1024)
def _statement(code: CodeType, line: int) -> _Statement | None:
    """Find the innermost statement on the line, with its nearest loop's variables and the branches that lead to it."""
    node, loop, branches = (
        _parse(tuple(linecache.getlines(code.co_filename))),
        _Loop(),
        list[tuple[int, bool]](),
    )
    while node is not None and (inner := _child_at(node, line)) is not None:
        if isinstance(node, ast.For):
            loop = _loop(node, node)
        elif isinstance(node, ast.FunctionDef):
            loop, branches = _Loop(), []
        elif isinstance(node, ast.If):
            branches.append((node.lineno, inner in node.body))
        node = inner
    if not isinstance(node, ast.stmt):
        return None
    if comprehension := next((each for each in ast.walk(node) if isinstance(each, ast.comprehension)), None):
        loop = within if any(within := _loop(comprehension, node)) else loop
    return _Statement(ast.unparse(node).partition("\n")[0][:_LONGEST_TEXT], loop, tuple(branches))


def _loop(loop: ast.For | ast.comprehension, statement: ast.AST) -> _Loop:
    names, source = [each.id for each in ast.walk(loop.target) if isinstance(each, ast.Name)], ast.unparse(loop.iter)
    if len(names) == 1 and source.endswith(".values()"):
        return _Loop(values=(names[0], source.removesuffix(".values()")))
    subscripts = (each.slice for each in ast.walk(statement) if isinstance(each, ast.Subscript))
    indices = {each.id for each in subscripts if isinstance(each, ast.Name)}
    return _Loop(tuple(name for name in names if ".items()" in source or ".named_" in source or name in indices))


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    """Return the child statement on the line, or None if there is none or several, as in `f(x); g(y)`."""
    children = [each for each in ast.iter_child_nodes(node) if isinstance(each, (ast.stmt, ast.ExceptHandler))]
    found = [each for each in children if each.lineno <= line <= (each.end_lineno or each.lineno)]
    return found[0] if len(found) == 1 else None


@functools.lru_cache(maxsize=16)
def _parse(lines: tuple[str, ...]) -> ast.AST | None:
    try:
        return ast.parse("".join(lines))
    except (SyntaxError, ValueError):  # a cell with a magic
        return None
