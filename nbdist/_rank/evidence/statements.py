"""Where a line stands in its function: in which statement, and inside which loops and branches."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

_ESCAPE = re.compile(r"^([ \t]*)(?:[\w, ]+=[ \t]*)?[%!](?!=).*", re.MULTILINE)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = (ast.stmt, ast.ExceptHandler, ast.match_case)


@dataclass(frozen=True)
class Place:
    scope: ast.AST
    """The function, or the whole file."""
    blocks: tuple[tuple[ast.AST, str], ...]
    """The compound statements around it, beginning with the outermost, each with the part that it is in."""
    statement: ast.AST

    @property
    def loops(self) -> list[ast.AST]:
        return [node for node, part in self.blocks if isinstance(node, _LOOPS) and part == "body"]

    @property
    def expressions(self) -> list[ast.AST]:
        """The statement's own parts, without any block under it."""
        return [child for child in ast.iter_child_nodes(self.statement) if not isinstance(child, _BLOCKS)]

    @property
    def first_line(self) -> int:
        return int(getattr(self.statement, "lineno", 0))

    @property
    def last_line(self) -> int:
        return max([self.first_line, *(getattr(each, "end_lineno", 0) for each in self.expressions)])

    @property
    def repeats(self) -> bool:
        """Whether its own expressions run many times, as a loop's head or a comprehension does."""
        if isinstance(self.statement, _LOOPS):
            return True
        return any(isinstance(node, ast.comprehension) for node in self._own_nodes())

    def is_always_reached(self, within: ast.AST) -> bool:
        """Whether every pass through this loop, or through the function, comes here. Inner loops count as entered.

        A `with` counts as a condition, since `no_sync()` and its like turn the communication in it off.
        """
        nodes = [self.scope, *(node for node, _ in self.blocks)]
        between = nodes[nodes.index(within) + 1 :]
        if not set(between).issubset(self.loops):
            return False
        exits = (ast.Continue, ast.Return)
        return not any(isinstance(node, exits) and node.lineno < self.first_line for node in ast.walk(within))

    def calls_once(self, function: str) -> bool:
        """Whether the statement calls a function of this name itself, and just once. `map(f, xs)` does not."""
        called = [node.func for node in self._own_nodes() if isinstance(node, ast.Call)]
        names = [getattr(each, "id", None) or getattr(each, "attr", None) for each in called]
        return names.count(function) == 1 and not self.repeats

    def assigned_until(self, line: float) -> set[str]:
        """Return the variables that this statement, or one up to that line, assigns to or into."""
        names = set()
        for node in ast.walk(self.scope):
            is_target = isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
            if is_target and self.first_line <= getattr(node, "lineno", 0) <= line:
                names.add(root_of(node))
        return names - {""}

    def left_over(self) -> set[str]:
        """Return the variables that the statement was about to set, and whose values are so from an earlier pass.

        A `for` that fails to get its next item sets all that its body does.
        """
        is_for = isinstance(self.statement, (ast.For, ast.AsyncFor))
        nodes = ast.walk(self.statement) if is_for else self._own_nodes()
        return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}

    def _own_nodes(self) -> Iterator[ast.AST]:
        for expression in self.expressions:
            yield from ast.walk(expression)


def place_of(file: str, line: int) -> Place | None:
    """Find the innermost statement on this line. Return None if there is none, or the source is not at hand."""
    node = _parsed("".join(linecache.getlines(file)))
    if node is None:
        return None
    scope = node
    blocks: list[tuple[ast.AST, str]] = []
    while inner := _child_at(node, line):
        part, child = inner
        if isinstance(node, (*_FUNCTIONS, ast.Module)):
            scope = node
            blocks = []
        else:
            blocks.append((node, part))
        node = child
    if isinstance(node, ast.Module):
        return None
    return Place(scope, tuple(blocks), node)


def root_of(node: ast.AST) -> str:
    """Return the variable with which a path such as `batch["x"].grad` begins, or "" if it begins otherwise."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def pop_last_expression(tree: ast.Module) -> ast.Expression | None:
    """Take the last statement out of the tree if it is an expression, so that its value can be had from `eval`."""
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        return None
    tree.body.pop()
    return ast.Expression(last.value)


def _child_at(node: ast.AST, line: int) -> tuple[str, ast.AST] | None:
    """Return the statement or clause directly under the node that covers the line, with its part, such as `orelse`."""
    for part, children in ast.iter_fields(node):
        if not isinstance(children, list):
            continue
        for child in children:
            if isinstance(child, _BLOCKS) and _covers(child, line):
                return part, child
    return None


def _covers(node: ast.stmt | ast.ExceptHandler | ast.match_case, line: int) -> bool:
    if isinstance(node, ast.match_case):  # it has no lines of its own
        return node.pattern.lineno <= line <= (node.body[-1].end_lineno or 0)
    return node.lineno <= line <= (node.end_lineno or 0)


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.AST | None:
    """Parse a file, or a cell, whose source holds its magics as they were typed."""
    for text in (source, _ESCAPE.sub(r"\1pass", source)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # compiling it has given them already
                return ast.parse(text)
        except (SyntaxError, ValueError):
            continue
    return None
