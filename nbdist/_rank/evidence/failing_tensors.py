"""The tensors of a failing line, and those of a healthy rank that can be shown to be their counterparts."""

from __future__ import annotations

import ast
import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._process.frames import is_user_file, plain_name
from nbdist._process.local_variables import locals_of
from nbdist._protocol.facts import TensorInfo, Visit
from nbdist._protocol.requests import ListTensors
from nbdist._rank.evidence.statements import Place, place_of, root_of
from nbdist._training.values import walker
from nbdist._training.values.lookup import look_up

_MAX_TENSORS = 16
_MAX_ITEMS = 8
_PATHS = (ast.Name, ast.Attribute, ast.Subscript)

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, beginning with the outermost."""


def tensors_at(frame: FrameType, line: int) -> tuple[TensorInfo, ...]:
    """List the tensors that the statement mentions, then the others of its function or top-level block."""
    variables, place = _variables(frame), place_of(frame.f_code.co_filename, line)
    paths = [path for part in (place.expressions if place else ()) for path in _paths_in(part, variables)]
    others = frame.f_code.co_names if frame.f_locals is frame.f_globals else locals_of(frame)
    return _described(dict.fromkeys([*paths, *others]), variables)


def visits_of(stack: Stack) -> tuple[Visit, ...]:
    visits: list[Visit] = []
    caller: Place | None = None
    for frame, line in stack:
        file, function, place = frame.f_code.co_filename, plain_name(frame.f_code.co_name), None
        if is_user_file(file):
            place, variables = place_of(file, line), _variables(frame)
            counters = tuple(_counters(loop, variables) for loop in place.loops) if place else ()
            owner = type(locals_of(frame, ["self"]).get("self")).__qualname__
            called_once = not visits or bool(caller and caller.calls_once(function))
            visits.append(Visit(file, function, line, owner, counters, called_once))
        caller = place
    return tuple(visits)


def counterparts(request: ListTensors, stack: Stack | None, namespace: Mapping[str, Any]) -> tuple[TensorInfo, ...]:
    """The named tensors, if this rank still has the values that it had in the same pass over the failing line.

    `stack` is None if this rank has finished the cell.
    """
    theirs = request.visits
    if not theirs or (failing := place_of(theirs[-1].file, theirs[-1].line)) is None or failing.repeats:
        return ()
    if stack is None:
        is_straight = all(isinstance(node, (ast.With, ast.AsyncWith)) for node, _ in failing.blocks)
        if len(theirs) > 1 or theirs[0].function != "<module>" or not is_straight:
            return ()
        variables, line = namespace, math.inf
    else:
        ours = visits_of(stack)
        places = [place for visit in ours if (place := place_of(visit.file, visit.line))]
        if len(places) < len(ours) or not _has_passed(theirs, failing, ours, places):
            return ()
        if not _is_same_pass(theirs, ours, places, request.waits_for_it):
            return ()
        frame = [frame for frame, _ in stack if is_user_file(frame.f_code.co_filename)][len(theirs) - 1]
        variables, line = _variables(frame), places[len(theirs) - 1].last_line
    changed = failing.assigned_until(line)
    return _described((name for name in request.names if changed.isdisjoint(_names_in(name))), variables)


def _has_passed(theirs: Sequence[Visit], failing: Place, ours: Sequence[Visit], places: Sequence[Place]) -> bool:
    """Whether the same calls have led this rank to the failing function, and it stands at or after the failing line."""
    depth = len(theirs) - 1
    if len(ours) <= depth or theirs[-1].function.startswith("<") != (theirs[-1].function == "<module>"):
        return False  # a lambda or a comprehension runs many times on one line
    for level, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if (their.file, their.function, their.owner) != (our.file, our.function, our.owner):
            return False
        if level < depth and their.line != our.line:
            return False
    here = places[depth]
    branches = [block for block in failing.blocks if not isinstance(block[0], (ast.With, ast.AsyncWith))]
    return here.scope is failing.scope and here.last_line >= failing.first_line and set(branches) <= set(here.blocks)


def _is_same_pass(theirs: Sequence[Visit], ours: Sequence[Visit], places: Sequence[Place], waits: bool) -> bool:
    """Each loop must be in the same pass: its counters say so, or no pass can end without the failed rank."""
    for level, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if not their.called_once and not (waits and _always_comes_here(places[level:], places[level].scope)):
            return False
        for loop, their_count, our_count in zip(places[level].loops, their.counters, our.counters, strict=False):
            if their_count != our_count:
                return False
            if not (their_count or (waits and _always_comes_here(places[level:], loop))):
                return False
    return True


def _always_comes_here(places: Sequence[Place], within: ast.AST) -> bool:
    outermost, *called = places
    return outermost.is_always_reached(within) and all(place.is_always_reached(place.scope) for place in called)


def _counters(loop: ast.AST, variables: Mapping[str, Any]) -> tuple[int, ...]:
    names = (node.id for node in ast.walk(getattr(loop, "target", ast.Pass())) if isinstance(node, ast.Name))
    return tuple(value for name in names if type(value := variables.get(name)) is int)


def _variables(frame: FrameType) -> Mapping[str, Any]:
    own = dict.fromkeys(frame.f_code.co_varnames)  # a local variable without a value still hides a global one
    return collections.ChainMap(locals_of(frame), own, frame.f_globals)


def _paths_in(node: ast.AST, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield the longest paths that lead to a tensor, and the items of a container that is passed on whole."""
    if isinstance(node, _PATHS) and root_of(node) and isinstance(node.ctx, ast.Load):
        with contextlib.suppress(LookupError):
            value, path = look_up(node, variables), ast.unparse(node)
            value = vars(value).get("data") if issubclass(type(value), collections.UserDict) else value
            if issubclass(type(value), (dict, list, tuple)):
                items = (edge for edge in walker.edges_of(value, _MAX_ITEMS) if edge.how is walker.ITEM)
                yield from (path + walker.spell(edge) for edge in items)
            yield path
            return
    for child in ast.iter_child_nodes(node):
        yield from _paths_in(child, variables)


def _names_in(path: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(path, mode="eval")) if isinstance(node, ast.Name)}


def _described(paths: Iterable[str], variables: Mapping[str, Any]) -> tuple[TensorInfo, ...]:
    def found() -> Iterator[TensorInfo]:
        for path in paths:
            with contextlib.suppress(LookupError, SyntaxError):  # a comprehension has a variable named `.0`
                value = look_up(ast.parse(path, mode="eval").body, variables)
                if issubclass(type(value), torch.Tensor):
                    yield tensor_info(path, value)

    return tuple(itertools.islice(found(), _MAX_TENSORS))


def tensor_info(name: str, tensor: Any) -> TensorInfo:
    with torch._C.DisableTorchFunction():
        try:
            shape = "[?]" if torch.nn.parameter.is_lazy(tensor) else str(list(tensor.shape))
        except RuntimeError:  # a nested tensor has none
            shape = "[?]"
        return TensorInfo(name, shape, str(tensor.dtype).removeprefix("torch."), tensor.device.type)
