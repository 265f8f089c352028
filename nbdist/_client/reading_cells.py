"""Tells from a cell's syntax that it only reads. What cannot be shown to read counts as a change."""

from __future__ import annotations

import ast

# These neither change an argument nor use up an iterator, as `list` and `sum` would.
_READING_BUILTINS = frozenset({"print", "len", "repr", "str", "int", "float", "bool", "round", "type", "isinstance"})
_READING_NODES = (
    ast.Module,
    ast.Expr,
    ast.Assert,
    ast.If,
    ast.Pass,
    ast.Constant,
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Slice,
    ast.Load,
    ast.Tuple,
    ast.List,
    ast.JoinedStr,
    ast.FormattedValue,
    ast.IfExp,
    ast.Compare,
    ast.BoolOp,
    ast.BinOp,
    ast.UnaryOp,
    ast.cmpop,
    ast.boolop,
    ast.operator,
    ast.unaryop,
    ast.keyword,
)


def only_reads(source: str) -> bool:
    """Whether the cell binds no name and calls none of the user's functions, as in `print(step, losses[-1])`."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):  # also for magics and shell commands, which may do anything
        return False
    return all(_reads(node) for node in ast.walk(tree))


def _reads(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id in _READING_BUILTINS
    return isinstance(node, _READING_NODES)
