"""Answers `%dist_show`. It reads only metadata, so it neither communicates nor waits for a GPU."""

from __future__ import annotations

import collections
import reprlib
import types
from collections.abc import Mapping
from typing import Any

import numpy
import torch

from nbdist._guard.guard import Guard
from nbdist._process import stack_copies, threads
from nbdist._process.scope import Expression, scope_of
from nbdist._protocol.memory import RankInventory, TakeInventory, VariableSummary
from nbdist._protocol.requests import Refusal
from nbdist._protocol.sharding import DescribeSharding, Holdings
from nbdist._rank.evidence.failing_tensors import tensor_info
from nbdist._rank.main_thread_hold import MainThreadHold, look_beside_the_cell
from nbdist._torch.tensors import is_dtensor, without_torch_function
from nbdist._training.models.memory import Census
from nbdist._training.models.sharding import sharding_of
from nbdist._training.models.shards import shard_of
from nbdist._training.values import kinds

_MAX_VARIABLES = 200
_PRESET = {"In", "Out", "rank", "world_size", "local_rank", "device", "gpu_id"}
_DEFINITIONS = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_SIZED = (dict, list, tuple, set, collections.deque)


def answer(
    request: DescribeSharding | TakeInventory,
    expression: Expression,
    operands: dict[str, Any],
    namespace: dict[str, Any],
    guard: Guard,
) -> Holdings | RankInventory | Refusal:
    """Describe a value's sharding, or list the variables. `operands` are the variables that the expression uses."""
    main_thread_hold = MainThreadHold(guard)
    with look_beside_the_cell(guard, request.seconds, main_thread_hold) as look:
        look.hold_main_thread()
        value = look.evaluate(expression, operands)
        variables = scope_of(stack_copies.innermost(threads.main_thread_id()), namespace)
        with without_torch_function():
            if isinstance(request, DescribeSharding):
                return _describe_sharding(request, value, variables)
            return _take_inventory(variables, torch.device(guard.plan.device), main_thread_hold)


def _describe_sharding(request: DescribeSharding, value: object, variables: Mapping[str, Any]) -> Holdings | Refusal:
    name = request.expression
    holdings = sharding_of(value, name, variables, request.most_tensors)
    if holdings.tensors or issubclass(type(value), (torch.nn.Module, torch.optim.Optimizer)):
        return holdings
    return Refusal(f"`{name}` is of type {holdings.kind}, and holds no tensor or model")


def _take_inventory(
    variables: Mapping[str, Any], device: torch.device, main_thread_hold: MainThreadHold
) -> RankInventory:
    census = Census(variables)
    listed = [
        VariableSummary(
            name, type(value).__name__, _describe(value), census.bytes_of(name), census.bytes_in_graphs_of(name)
        )
        for name, value in variables.items()
        if _is_listed(name, value)
    ]
    memory = census.memory(device, main_thread_hold.allocator_is_free)
    listed.sort(key=lambda variable: -variable.bytes)
    return RankInventory(tuple(listed[:_MAX_VARIABLES]), len(listed[_MAX_VARIABLES:]), memory, census.is_complete)


def _is_listed(name: object, value: object) -> bool:
    if type(name) is not str or name.startswith("_") or name in _PRESET:
        return False
    return not (issubclass(type(value), _DEFINITIONS) or kinds.is_machinery(type(value)))


def _describe(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        info = tensor_info("", value)
        spread = f", {shard_of(value).placement}" if is_dtensor(value) else ""
        return f"{info.dtype} {info.shape} on {info.device}{spread}"
    if kind is numpy.ndarray:
        return f"{value.dtype} {list(value.shape)}"
    if kind is int and value.bit_length() > 128:  # Python refuses to print a huge one
        return f"{value.bit_length():,} bits"
    if kind in (bool, int, float, str, type(None)):
        return reprlib.repr(value)
    for base in _SIZED:
        if issubclass(kind, base):
            count = base.__len__(value)  # a subclass's own `__len__` is the user's code
            return "1 item" if count == 1 else f"{count:,} items"
    return ""
