"""Finds the calls at which a script would wait for someone to type."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from nbdist._tools.export.code import replace_nodes

_DEBUGGER = re.compile(
    r"(builtins\.|debugpy\.|torch\.distributed\.)?breakpoint"
    r"|((i?pdb|pudb|IPython\.core\.debugger)\.(Pdb\(\)\.)?)?set_trace"
    r"|(i?pdb|pudb)\.(post_mortem|pm)"
    r"|IPython\.embed"
)
_QUESTION = re.compile(r"(builtins\.)?input|getpass\.getpass")
_IMPORT_IN_PLACE = re.compile(r"^__import__\('(\w+)'\)")


def without_debuggers(code: str, definitions: Mapping[str, str]) -> str:
    """Take out each call that opens a debugger. `definitions` says what the script's imported names stand for."""
    tree = ast.parse(code)
    statements = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    edits = []
    for call in _calls(tree, _DEBUGGER, definitions):
        edits.append((call, "pass" if call in statements else "None"))
    return replace_nodes(code, edits)


def asks_for_input(code: str, definitions: Mapping[str, str]) -> bool:
    return bool(_calls(ast.parse(code), _QUESTION, definitions))


def _calls(tree: ast.AST, functions: re.Pattern[str], definitions: Mapping[str, str]) -> list[ast.Call]:
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if functions.fullmatch(_full_name(call.func, definitions))]


def _full_name(function: ast.expr, definitions: Mapping[str, str]) -> str:
    written = _IMPORT_IN_PLACE.sub(r"\1", ast.unparse(function))
    first, dot, rest = written.partition(".")
    return definitions.get(first, first) + dot + rest
