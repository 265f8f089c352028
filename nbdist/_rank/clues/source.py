"""Reads the source around a call, to find the branches, jumps and handlers by which a rank can skip it."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import NamedTuple

from nbdist._process.frames import make_frame
from nbdist._protocol.clues import Detour, Line, Route

_LONGEST_TEXT = 100
_MAX_DETOURS = 8
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_JUMPS = (ast.Break, ast.Continue, ast.Return)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DETACHES = re.compile(r"\.detach\(\)|\.data\b|\bno_grad\(|\.(item|numpy|tolist)\(\)")


class _Fork(NamedTuple):
    """A condition or a handler, at which a rank can take another way."""

    kind: str
    line: int
    text: str


def line_at(code: CodeType, number: int) -> Line:
    frame = make_frame(code.co_filename, number, code.co_name)
    return Line(frame.place, frame.source[:_LONGEST_TEXT])


def route_through(calls: Sequence[tuple[CodeType, int]]) -> Route:
    """Join the routes to these lines, which begin with the innermost."""
    routes = [_route(code, code.co_filename, number) for code, number in calls]
    detours = dict.fromkeys(detour for route in routes for detour in route.detours)
    return Route(tuple(detours)[:_MAX_DETOURS], any(route.is_in_loop for route in routes))


def detaching_lines(code: CodeType) -> Iterator[Line]:
    """Yield the function's lines that seem to take a tensor out of the graph."""
    numbers = {number for _, _, number in code.co_lines() if number}
    for number in sorted(numbers):
        without_comment = linecache.getline(code.co_filename, number).partition("#")[0]
        if _DETACHES.search(without_comment):
            yield line_at(code, number)


@functools.lru_cache(maxsize=256)
def _route(code: CodeType, file: str, number: int) -> Route:
    """Find the route to a line. `code` only serves as the cache's key, since a file can be edited and loaded again."""
    path = _path_to(file, number)
    if not path:
        return Route()
    scope = path[0]
    loops = [node for node in path if isinstance(node, _LOOPS)]
    forks = [*reversed(list(_forks_around(path))), *_Jumps(number, loops).forks_in(scope, None, None)]
    function = getattr(scope, "name", "")  # the code's own name may be that of a comprehension
    detours = []
    for fork in forks:
        place = make_frame(file, fork.line, function).place
        detours.append(Detour(fork.kind, Line(place, fork.text[:_LONGEST_TEXT])))
    is_in_loop = bool(loops) or any(isinstance(node, _COMPREHENSIONS) for node in path)
    return Route(tuple(detours), is_in_loop)


def _path_to(file: str, number: int) -> list[ast.AST]:
    """Return the nodes around a line, beginning with its function or module."""
    try:
        path: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    except (SyntaxError, ValueError):  # a cell with a magic
        return []
    while around := [each for each in ast.iter_child_nodes(path[-1]) if _spans(each, number)]:
        inner = around[-1]
        if isinstance(inner, _SCOPES):
            path.clear()
        path.append(inner)
    return path


def _spans(node: ast.AST, number: int) -> bool:
    if isinstance(node, ast.match_case):  # it has no position of its own
        return any(_spans(each, number) for each in node.body)
    return getattr(node, "lineno", number + 1) <= number <= getattr(node, "end_lineno", 0)


def _forks_around(path: Sequence[ast.AST]) -> Iterator[_Fork]:
    """Yield the conditions and handlers that enclose the line, the outermost first."""
    for node, inner in zip(path, [*path[1:], None], strict=True):
        if isinstance(node, ast.If) and inner is not node.test and "__name__" not in ast.unparse(node.test):
            yield _condition(node, inner)
        elif isinstance(node, ast.Try) and inner in (*node.body, *node.orelse):
            yield from (_handler(each) for each in node.handlers if not _always_raises(each))


class _Jumps:
    """Finds the jumps that can keep a rank from the call on one line."""

    def __init__(self, line: int, loops: Sequence[ast.AST]) -> None:
        self._line = line
        self._loops_around_the_call = loops

    def forks_in(self, node: ast.AST, fork: _Fork | None, loop: ast.AST | None) -> Iterator[_Fork]:
        """Yield the fork that leads to each such jump in the node. `fork` and `loop` are the nearest around that."""
        for child in ast.iter_child_nodes(node):
            if isinstance(node, ast.If):
                fork = _condition(node, child)
            elif isinstance(node, ast.ExceptHandler):
                fork = _handler(node)
            if isinstance(child, _JUMPS):
                if fork is not None and self._can_skip_the_call(child, loop):
                    kind = "except" if fork.kind == "except" else type(child).__name__.lower()
                    yield fork._replace(kind=kind)
            elif not isinstance(child, (*_SCOPES, ast.expr)):
                yield from self.forks_in(child, fork, child if isinstance(child, _LOOPS) else loop)

    def _can_skip_the_call(self, jump: ast.stmt, loop: ast.AST | None) -> bool:
        is_before = jump.lineno < self._line
        if isinstance(jump, ast.Return):
            return is_before or any(_spans(each, jump.lineno) for each in self._loops_around_the_call)
        return loop in self._loops_around_the_call and (is_before or isinstance(jump, ast.Break))


def _condition(node: ast.If, inner: ast.AST | None) -> _Fork:
    text = f"if {ast.unparse(node.test)}"
    if inner in node.orelse:
        text += ": … else"
    return _Fork("branch", node.lineno, text)


def _handler(handler: ast.ExceptHandler) -> _Fork:
    text = f"except {ast.unparse(handler.type)}" if handler.type else "except"
    return _Fork("except", handler.lineno, text)


def _always_raises(handler: ast.ExceptHandler) -> bool:
    has_jump = any(isinstance(each, _JUMPS) for each in ast.walk(handler))
    return isinstance(handler.body[-1], ast.Raise) and not has_jump
