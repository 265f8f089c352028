"""Limits the calls in an expression to those that only read, for a job that may only be looked at.

A look puts back what a call does to tensors and objects, but not what it does to files, sockets or the process.
"""

from __future__ import annotations

import ast
import builtins
import collections
import copy
import types
from typing import Any

import numpy
import torch

from nbdist._errors import OptionError
from nbdist._process.scope import Expression

_CHECK = "__nbdist_reader__"
_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "format", "int", "isinstance", "len"),
    *("list", "max", "min", "next", "range", "repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple"),
    *("type", "zip"),
)
_PLAIN_VALUES = (str, bytes, int, float, tuple, list, dict, set, frozenset, collections.deque)
_READERS_OF_TORCH = {
    *("parameters", "named_parameters", "buffers", "named_buffers", "modules", "named_modules", "children"),
    *("named_children", "state_dict", "get_last_lr", "get_scale"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
}
_OPERATORS_IN_PYTHON = ("norm", "unique", "einsum")
_READERS_OF_ARRAYS = {"all", "any", "argmax", "argmin", "item", "max", "mean", "min", "std", "sum", "tolist"}
_NOT_OF_TENSORS = ("register", "retain", "record", "numpy")  # the last keeps FSDP from ever freeing the tensor


def limit_calls(expression: Expression, variables: dict[str, Any]) -> None:
    """Change the expression's code, and add to its variables, so that any other call raises before it is made."""
    tree = copy.deepcopy(expression.tree)
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        call.func = ast.Call(ast.Name(_CHECK, ast.Load()), [call.func, ast.Constant(ast.unparse(call.func))], [])
    expression.code = compile(ast.fix_missing_locations(tree), expression.code.co_filename, "eval")
    variables[_CHECK] = _require_reader


def _require_reader(function: Any, text: str) -> Any:
    if not only_reads(function):
        raise OptionError(
            f"`{text}` might change or end the job, which can only be looked at. Read its variables, with the "
            "functions of tensors and plain values, or start it with --keep"
        )
    return function


def only_reads(function: Any) -> bool:
    """Whether calling it can do nothing that a look does not put back."""
    if any(function is getattr(builtins, name) for name in _BUILTINS):
        return True
    if type(function) not in (types.BuiltinFunctionType, types.FunctionType, types.MethodType):
        return False
    name = function.__name__
    owner = getattr(function, "__self__", None)
    is_native = type(function) is types.BuiltinFunctionType
    package = (function.__module__ or "").partition(".")[0]
    if name.endswith("_"):  # in place, or special
        return False
    if isinstance(owner, torch.Tensor):
        return (is_native or package == "torch") and not name.startswith(_NOT_OF_TENSORS)
    if isinstance(owner, (numpy.ndarray, numpy.generic)):
        return is_native and name in _READERS_OF_ARRAYS
    if package == "torch":
        is_operator = name in _OPERATORS_IN_PYTHON or (is_native and hasattr(torch.ops.aten, name))
        return name in _READERS_OF_TORCH or (is_operator and function is getattr(torch, name, None))
    return is_native and (package == "math" or isinstance(owner, _PLAIN_VALUES))
