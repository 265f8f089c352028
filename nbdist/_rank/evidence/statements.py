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
        nodes = (node for part in self.expressions for node in ast.walk(part))
        return isinstance(self.statement, _LOOPS) or any(isinstance(node, ast.comprehension) for node in nodes)

    def is_always_reached(self, within: ast.AST) -> bool:
        """Whether every pass through this loop, or through the function, comes here. Inner loops count as entered.

        A `with` counts as a condition, since `no_sync()` and its like turn the communication in it off.
        """
        nodes = [self.scope, *(node for node, _ in self.blocks)]
        if not set(nodes[nodes.index(within) + 1 :]) <= set(self.loops):
            return False
        exits = (ast.Continue, ast.Return)
        return not any(isinstance(node, exits) and node.lineno < self.first_line for node in ast.walk(within))

    def calls_once(self, function: str) -> bool:
        """Whether the statement calls a function of this name itself, and just once. `map(f, xs)` does not."""
        nodes = [node for part in self.expressions for node in ast.walk(part)]
        called = (node.func for node in nodes if isinstance(node, ast.Call))
        names = [getattr(each, "id", None) or getattr(each, "attr", None) for each in called]
        return names.count(function) == 1 and not self.repeats

    def assigned_until(self, line: float) -> set[str]:
        """The variables that this statement, or one up to that line, assigns to or into."""
        targets = (
            node for node in ast.walk(self.scope) if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))
        )
        within = (node for node in targets if self.first_line <= getattr(node, "lineno", 0) <= line)
        return {name for node in within if (name := root_of(node))}


def place_of(file: str, line: int) -> Place | None:
    """None if the source is not at hand."""
    if (node := _parsed("".join(linecache.getlines(file)))) is None:
        return None
    scope: ast.AST = node
    blocks: list[tuple[ast.AST, str]] = []
    while inner := next(((part, child) for part, child in _blocks_of(node) if _covers(child, line)), None):
        if isinstance(node, (*_FUNCTIONS, ast.Module)):
            scope, blocks = node, []
        else:
            blocks.append((node, inner[0]))
        node = inner[1]
    return None if isinstance(node, ast.Module) else Place(scope, tuple(blocks), node)


def root_of(node: ast.AST) -> str:
    """The variable with which a path such as `batch["x"].grad` begins."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _blocks_of(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for part, children in ast.iter_fields(node):
        if isinstance(children, list):
            yield from ((part, child) for child in children if isinstance(child, _BLOCKS))


def _covers(node: ast.AST, line: int) -> bool:
    first, last = (node.pattern, node.body[-1]) if isinstance(node, ast.match_case) else (node, node)
    return bool(getattr(first, "lineno", 0) <= line <= getattr(last, "end_lineno", 0))


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> ast.AST | None:
    """A cell's source holds its magics as they were typed."""
    for text in (source, _ESCAPE.sub(r"\1pass", source)):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # compiling it has given them already
                return ast.parse(text)
        except (SyntaxError, ValueError):
            continue
    return None
