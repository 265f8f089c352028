"""Follows a path such as `trainer.model.layers[0]` through stored references, and so runs none of the user's code.

Evaluating it could do anything: a property may compute, a DTensor's index communicates, and a defaultdict grows.
"""

from __future__ import annotations

import ast
import collections
import inspect
import types
from collections.abc import Mapping
from typing import Any

import torch

from nbdist._torch import modules
from nbdist._torch.tensors import without_torch_function
from nbdist._training.values.tensors import gradient_of

_MISSING = object()
_STORED_FIELDS = (types.MemberDescriptorType, type(vars(collections.namedtuple("_Pair", "first"))["first"]))
_MODULE_LISTS = (torch.nn.Sequential, torch.nn.ModuleList)


def look_up(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Return the value at the path. Raise LookupError if it leads nowhere, or only running code could give it."""
    match node:
        case ast.Name(name):
            value = variables.get(name, _MISSING)
        case ast.Attribute(owner, name):
            value = _attribute(look_up(owner, variables), name)
        case ast.Subscript(owner, index):
            value = _item(look_up(owner, variables), look_up(index, variables))
        case ast.Constant(constant):
            value = constant
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            value = -number
        case _:
            value = _MISSING
    if value is _MISSING:
        raise LookupError(ast.unparse(node))
    return value


def _attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if issubclass(kind, torch.Tensor) and name == "grad":
        with without_torch_function():
            return gradient_of(owner)
    value = inspect.getattr_static(owner, name, _MISSING)
    if type(value) in _STORED_FIELDS:
        try:
            return value.__get__(owner)
        except AttributeError:
            return _MISSING
    if value is not _MISSING:
        is_computed = hasattr(type(value), "__get__") and value is inspect.getattr_static(kind, name, None)
        return _MISSING if is_computed else value
    if issubclass(kind, torch.nn.Module):
        members = _members(owner)
        if name in members:
            return members[name]
        for wrapped in modules.TRANSPARENT_CHILDREN:
            if wrapped in members:
                return _attribute(members[wrapped], name)
    return _MISSING


def _members(module: Any) -> dict[str, Any]:
    return {**modules.own_parameters(module), **modules.own_buffers(module), **modules.children_of(module)}


def _item(owner: Any, key: Any) -> Any:
    kind = type(owner)
    if not (type(key) in (str, int) or issubclass(type(key), torch.nn.Parameter)):
        return _MISSING
    if issubclass(kind, collections.UserDict):  # such as a tokenizer's output
        return _item(vars(owner).get("data"), key)
    if issubclass(kind, dict):
        return dict.get(owner, key, _MISSING)
    if issubclass(kind, (torch.nn.ModuleDict, torch.nn.ParameterDict)):
        return _members(owner).get(key, _MISSING)
    if issubclass(kind, _MODULE_LISTS):
        return _item(list(modules.children_of(owner).values()), key)
    if type(key) is int and getattr(kind, "__getitem__", None) in (list.__getitem__, tuple.__getitem__):
        return owner[key] if -len(owner) <= key < len(owner) else _MISSING
    return _MISSING
