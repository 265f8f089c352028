"""Reads the statement on one of the user's lines, with the loop and the branches around it."""

from __future__ import annotations

import ast
import functools
import linecache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from nbdist._process.local_variables import locals_of

_LONGEST_TEXT = 120
_JUMPS = (ast.Return, ast.Continue, ast.Break, ast.Raise)


class Loop(NamedTuple):
    """The variables of a loop that say which value a turn is about."""

    keys: tuple[str, ...] = ()
    """The loop variables that may name a value: those from items() or named_*(), or those used as a subscript."""
    value_and_table: tuple[str, str] | None = None
    """The two names in `for value in table.values()`."""

    def keys_in(self, frame: FrameType) -> tuple[str, ...]:
        """Return the keys that the loop is at in this frame."""
        names = self.value_and_table or self.keys
        own = locals_of(frame, names)
        found: list[Any] = [own.get(name, frame.f_globals.get(name)) for name in names]
        if self.value_and_table and isinstance(found[1], dict):
            current, table = found
            found = [key for key, value in table.items() if value is current][:1]
        return tuple(key[:_LONGEST_TEXT] for key in found if type(key) is str)


class Statement(NamedTuple):
    text: str
    loop: Loop
    branches: tuple[tuple[int, bool], ...]
    """The line of each `if` around it, and whether it is in the first branch."""


@functools.lru_cache(maxsize=1024)
def statement_at(code: CodeType, line: int) -> Statement | None:
    tree = _parse(tuple(linecache.getlines(code.co_filename)))
    if tree is None:
        return None
    return find_statement(tree, line)


def find_statement(node: ast.AST, line: int) -> Statement | None:
    """Find the innermost statement on the line, with its nearest loop and the branches that lead to it."""
    loop = Loop()
    branches: list[tuple[int, bool]] = []
    while (inner := _child_at(node, line)) is not None:
        if isinstance(node, ast.For):
            loop = _read_loop(node, node)
        elif isinstance(node, ast.FunctionDef):
            loop = Loop()
            branches = []
        elif isinstance(node, ast.If):
            branches.append((node.lineno, inner in node.body))
        branches += [(each.lineno, False) for each in _exits_before(inner, node)]
        node = inner
    if not isinstance(node, ast.stmt):
        return None
    first_line = ast.unparse(node).partition("\n")[0]
    return Statement(first_line[:_LONGEST_TEXT], _loop_within(node) or loop, tuple(branches))


def _exits_before(statement: ast.AST, parent: ast.AST) -> list[ast.If]:
    """Return the earlier `if`s of the same block that end in a jump. What follows one is in effect its `else`."""
    for _, block in ast.iter_fields(parent):
        if isinstance(block, list) and statement in block:
            earlier = block[: block.index(statement)]
            return [each for each in earlier if isinstance(each, ast.If) and isinstance(each.body[-1], _JUMPS)]
    return []


def _loop_within(statement: ast.stmt) -> Loop | None:
    """Return the loop of the statement's first comprehension, if that has any keys."""
    for node in ast.walk(statement):
        if isinstance(node, ast.comprehension):
            loop = _read_loop(node, statement)
            return None if loop == Loop() else loop
    return None


def _read_loop(loop: ast.For | ast.comprehension, statement: ast.AST) -> Loop:
    names = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    source = ast.unparse(loop.iter)
    if len(names) == 1 and source.endswith(".values()"):
        return Loop(value_and_table=(names[0], source.removesuffix(".values()")))
    if ".items()" in source or ".named_" in source:
        return Loop(tuple(names))
    subscripts = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name):
            subscripts.add(node.slice.id)
    return Loop(tuple(name for name in names if name in subscripts))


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
