"""Finds the values that an expression starts from. It can change only what those lead to."""

from __future__ import annotations

import ast
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from nbdist._process.scope import Expression
from nbdist._training.looks import reach
from nbdist._training.values.lookup import look_up

_UNKNOWN: Any = object()
_NAMING_ANYTHING = frozenset({"globals", "locals", "vars", "eval", "exec", "__import__"})


def roots_of(expression: Expression, variables: dict[str, Any]) -> list[Any]:
    """Return the values that the expression computes with: for `trainer.loss.item()` the loss, and not the trainer.

    There are none if it only follows stored references, as `step, losses[-1]` does.
    """
    body = expression.tree.body
    visible = {name: variables[name] for name in expression.names - expression.own_names if name in variables}
    items = body.elts if type(body) is ast.Tuple else [body]
    if all(_stored(item, visible) is not _UNKNOWN for item in items):
        return []
    roots = list(_operands(body, visible))
    roots += [variables[name] for name in expression.names & expression.own_names if name in variables]
    if any(type(root) is types.ModuleType for root in roots) or expression.assigns:
        roots.append(reach.Code(expression.code, variables))
    if not _NAMING_ANYTHING.isdisjoint(expression.names):
        roots.append(variables)
    return roots


def is_inert(value: Any) -> bool:
    """Whether the value has no state in Python, and leads to none. A tensor changes through torch's operators."""
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is types.ModuleType
    return type(value) in reach.IMMUTABLE or issubclass(type(value), torch.Tensor)


def _operands(node: ast.AST, variables: Mapping[str, Any]) -> Iterator[Any]:
    value = _stored(node, variables) if isinstance(node, ast.expr) else _UNKNOWN
    if value is _UNKNOWN:
        for child in ast.iter_child_nodes(node):
            yield from _operands(child, variables)
    elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):  # the slice itself is a copy
        yield from value
    else:
        yield value


def _stored(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Return the node's value if it takes no code to get it."""
    match node:
        case ast.Call(ast.Name("len"), [argument], []) if "len" not in variables:
            container = _stored(argument, variables)
            return len(container) if type(container) in reach.CONTAINERS else _UNKNOWN
        case ast.Subscript(owner, ast.Slice(lower, upper, None)):
            items = _stored(owner, variables)
            bounds = [None if each is None else _stored(each, variables) for each in (lower, upper)]
            is_plain = type(items) in (list, tuple) and all(each is None or type(each) is int for each in bounds)
            return items[slice(*bounds)] if is_plain else _UNKNOWN
        case ast.Attribute(_, "grad"):  # a gradient may be read only while the main thread is held
            return _UNKNOWN
        case ast.Attribute(owner) | ast.Subscript(owner) if _stored(owner, variables) is _UNKNOWN:
            return _UNKNOWN
    try:
        return look_up(node, variables)
    except LookupError:
        return _UNKNOWN
