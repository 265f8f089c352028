"""Tells from the source whether a call is the last work that its caller does."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence

_WINDS_DOWN = re.compile(
    r"print|info|exit|time|perf_counter|get_rank|is_initialized|barrier|wait_for_everyone"
    r"|close|finish|end_training|\w*(destroy|clean_?up|shutdown|teardown)\w*"
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_REPEATING = (*_LOOPS, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.Lambda)


def is_last_call(module: ast.Module, line: int, function: str) -> bool:
    """Whether this line calls the function once, and only clean-up follows in the line's own function or module.

    A `main` need not be called by name, since launchers such as `fire.Fire(main)` call it.
    """
    following: list[ast.stmt] = []
    is_in_a_loop = False
    node: ast.AST = module
    while found := _inner_statement(node, line):
        statement, later = found
        if isinstance(node, _FUNCTIONS):
            following = []
            is_in_a_loop = False
        is_in_a_loop = is_in_a_loop or isinstance(node, _LOOPS)
        following += later
        node = statement
    if is_in_a_loop or any(isinstance(each, _REPEATING) for each in ast.walk(node)):
        return False
    calls = _calls_in([node])
    named = [call for call in calls if _name_of(call) == function]
    if named:
        done = _calls_in(named[:1])  # with those that gave its arguments, as in `main(parse_args())`
    elif function == "main":
        done = calls
    else:
        return False
    remaining = [call for call in _calls_in([node, *following]) if call not in done]
    return all(_WINDS_DOWN.fullmatch(_name_of(call)) for call in remaining)


def _inner_statement(node: ast.AST, line: int) -> tuple[ast.stmt, list[ast.stmt]] | None:
    """Return the statement directly inside the node that has the line, and those inside it that run afterwards."""
    blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
    blocks += [each.body for each in (*getattr(node, "handlers", ()), *getattr(node, "cases", ()))]
    for block in blocks:
        for index, statement in enumerate(block):
            if statement.lineno <= line <= (statement.end_lineno or line):
                later = block[index + 1 :]
                if isinstance(node, ast.Try) and block is not node.finalbody:
                    later = [*later, *node.orelse, *node.finalbody] if block is node.body else later + node.finalbody
                return statement, later
    return None


def _calls_in(nodes: Sequence[ast.AST]) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
