"""Reads the source around a call, to find the branches, jumps and handlers by which a rank can skip it."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from collections.abc import Iterator, Sequence
from types import CodeType

from nbdist._process.frames import make_frame
from nbdist._protocol.clues import Detour, Line, Route

_LONGEST_TEXT = 100
_MAX_DETOURS = 8
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DETACHES = re.compile(r"\.detach\(\)|\.data\b|\bno_grad\(|\.(item|numpy|tolist)\(\)")


def line_at(code: CodeType, number: int) -> Line:
    frame = make_frame(code.co_filename, number, code.co_name)
    return Line(frame.place, frame.source[:_LONGEST_TEXT])


def route_through(calls: Sequence[tuple[CodeType, int]]) -> Route:
    """`calls` begins with the innermost."""
    routes = [_route(code, code.co_filename, number) for code, number in calls]
    detours = dict.fromkeys(detour for route in routes for detour in route.detours)
    return Route(tuple(detours)[:_MAX_DETOURS], any(route.is_in_loop for route in routes))


def detaching_lines(code: CodeType) -> Iterator[Line]:
    for number in sorted({number for _, _, number in code.co_lines() if number}):
        if _DETACHES.search(linecache.getline(code.co_filename, number).partition("#")[0]):
            yield line_at(code, number)


@functools.lru_cache(maxsize=256)
def _route(code: CodeType, file: str, number: int) -> Route:
    """`code` only serves as the cache's key, together with `file`, since equal code may come from different files."""
    if not (path := _path_to(file, number)):
        return Route()
    found: list[tuple[str, int, str]] = []
    for node, inner in zip(path, [*path[1:], None], strict=True):
        if isinstance(node, ast.If) and inner is not node.test and "__name__" not in ast.unparse(node.test):
            found.append(("branch", node.lineno, _condition(node, is_else=inner in node.orelse)))
        elif isinstance(node, ast.Try) and inner in (*node.body, *node.orelse):
            found += [("except", each.lineno, _handler(each)) for each in node.handlers if not _raises(each)]
    found.reverse()
    loops = [node for node in path if isinstance(node, _LOOPS)]
    found += _exits(path[0], "", 0, number, loops, None)
    function = getattr(path[0], "name", "")  # the code's own name may be that of a comprehension
    detours = (
        Detour(kind, Line(make_frame(file, at, function).place, text[:_LONGEST_TEXT])) for kind, at, text in found
    )
    return Route(tuple(detours), bool(loops) or any(isinstance(node, _COMPREHENSIONS) for node in path))


def _path_to(file: str, number: int) -> list[ast.AST]:
    """The nodes around a line, beginning with its function or module."""
    try:
        path: list[ast.AST] = [ast.parse("".join(linecache.getlines(file)))]
    except (SyntaxError, ValueError):  # a cell with a magic
        return []
    while around := [each for each in ast.iter_child_nodes(path[-1]) if _spans(each, number)]:
        path = [around[-1]] if isinstance(around[-1], _SCOPES) else [*path, around[-1]]
    return path


def _spans(node: ast.AST, number: int) -> bool:
    if isinstance(node, ast.match_case):  # it has no position of its own
        return any(_spans(each, number) for each in node.body)
    return getattr(node, "lineno", number + 1) <= number <= getattr(node, "end_lineno", 0)


def _exits(
    node: ast.AST, reason: str, reason_at: int, call: int, loops: Sequence[ast.AST], loop: ast.AST | None
) -> Iterator[tuple[str, int, str]]:
    """Find the jumps that can keep a rank from the call, each with the condition or handler that leads to it."""
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.If):
            reason, reason_at = _condition(node, is_else=child in node.orelse), node.lineno
        elif isinstance(node, ast.ExceptHandler):
            reason, reason_at = _handler(node), node.lineno
        if isinstance(child, (ast.Break, ast.Continue, ast.Return)):
            is_before = child.lineno < call
            if isinstance(child, ast.Return):
                matters = is_before or any(_spans(each, child.lineno) for each in loops)
            else:
                matters = loop in loops and (is_before or isinstance(child, ast.Break))
            if matters and reason:
                yield "except" if reason.startswith("except") else type(child).__name__.lower(), reason_at, reason
        elif not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _exits(child, reason, reason_at, call, loops, child if isinstance(child, _LOOPS) else loop)


def _condition(node: ast.If, is_else: bool) -> str:
    return f"if {ast.unparse(node.test)}{': … else' * is_else}"


def _handler(handler: ast.ExceptHandler) -> str:
    return f"except {ast.unparse(handler.type)}" if handler.type else "except"


def _raises(handler: ast.ExceptHandler) -> bool:
    return isinstance(handler.body[-1], ast.Raise) and not any(
        isinstance(each, (ast.Break, ast.Continue, ast.Return)) for each in ast.walk(handler)
    )
