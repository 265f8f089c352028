"""The tensors of a failing line, and those of a healthy rank that can be shown to be their counterparts."""

from __future__ import annotations

import ast
import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch

from nbdist._process.frames import is_user_frame, plain_name
from nbdist._process.local_variables import locals_of
from nbdist._protocol.facts import TensorInfo, Visit
from nbdist._protocol.requests import ListTensors
from nbdist._rank.evidence.statements import Place, place_of, root_of
from nbdist._torch.tensors import without_torch_function
from nbdist._training.values import walker
from nbdist._training.values.lookup import look_up

_MAX_TENSORS = 16
_MAX_ITEMS = 8
_WITH = (ast.With, ast.AsyncWith)
_PATHS = (ast.Name, ast.Attribute, ast.Subscript)

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, beginning with the outermost."""


def tensors_at(frame: FrameType, line: int) -> tuple[TensorInfo, ...]:
    """List the tensors that the statement mentions, then the others of its function or top-level block."""
    variables = _variables(frame)
    place = place_of(frame.f_code.co_filename, line)
    paths: list[str] = []
    if place is not None:
        for expression in place.expressions:
            paths += _paths_in(expression, variables)
        if isinstance(place.statement, ast.AugAssign):  # its target is read too
            paths.append(root_of(place.statement.target))
    is_top_level = frame.f_locals is frame.f_globals
    left_over = place.left_over() if place else set()
    paths += [name for name in (frame.f_code.co_names if is_top_level else locals_of(frame)) if name not in left_over]
    return _described(dict.fromkeys(paths), variables)


def visits_of(stack: Stack) -> tuple[Visit, ...]:
    """Describe where each of the user's functions on the stack stands."""
    visits: list[Visit] = []
    caller: Place | None = None
    for frame, line in stack:
        if not is_user_frame(frame):
            caller = None
            continue
        file = frame.f_code.co_filename
        function = plain_name(frame.f_code.co_name)
        place = place_of(file, line)
        variables = _variables(frame)
        counters = tuple(_counters(loop, variables) for loop in place.loops) if place else ()
        owner = type(locals_of(frame, ["self"]).get("self")).__qualname__
        called_once = not visits or (caller is not None and caller.calls_once(function))
        visits.append(Visit(file, function, line, owner, counters, called_once))
        caller = place
    return tuple(visits)


def counterparts(request: ListTensors, stack: Stack | None, namespace: Mapping[str, Any]) -> tuple[TensorInfo, ...]:
    """Describe the named tensors, if this rank still has the values that it had in the same pass over the failing line.

    `stack` is None if this rank has finished the cell.
    """
    theirs = request.visits
    if not theirs:
        return ()
    failing = place_of(theirs[-1].file, theirs[-1].line)
    if failing is None or failing.repeats:
        return ()

    if stack is None:
        is_top_level = len(theirs) == 1 and theirs[0].function == "<module>"
        if not is_top_level or _branches_around(failing):
            return ()
        return _unchanged(request.names, failing.assigned_until(math.inf), namespace)

    ours = visits_of(stack)
    found = [place_of(visit.file, visit.line) for visit in ours]
    places = [place for place in found if place is not None]
    if len(places) < len(ours) or not _has_passed(theirs, failing, ours, places):
        return ()
    if not _is_same_pass(theirs, ours, places, request.waits_for_it):
        return ()
    depth = len(theirs) - 1
    frames = [frame for frame, _ in stack if is_user_frame(frame)]
    return _unchanged(request.names, failing.assigned_until(places[depth].last_line), _variables(frames[depth]))


def _unchanged(paths: Iterable[str], changed: set[str], variables: Mapping[str, Any]) -> tuple[TensorInfo, ...]:
    """Describe the tensors whose paths mention none of the changed variables."""
    return _described((path for path in paths if changed.isdisjoint(_names_in(path))), variables)


def _branches_around(place: Place) -> set[tuple[ast.AST, str]]:
    """Return the blocks around a place that a rank may skip or repeat: all but those of a `with`."""
    return {(node, part) for node, part in place.blocks if not isinstance(node, _WITH)}


def _has_passed(theirs: Sequence[Visit], failing: Place, ours: Sequence[Visit], places: Sequence[Place]) -> bool:
    """Whether the same calls have led this rank to the failing function, and it stands at or after the failing line."""
    depth = len(theirs) - 1
    if len(ours) <= depth:
        return False
    function = theirs[depth].function
    if function.startswith("<") and function != "<module>":  # a lambda or a comprehension runs many times on one line
        return False
    for level, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if (their.file, their.function, their.owner) != (our.file, our.function, our.owner):
            return False
        if level < depth and their.line != our.line:
            return False
    here = places[depth]
    if here.scope is not failing.scope or here.last_line < failing.first_line:
        return False
    return _branches_around(failing).issubset(here.blocks)


def _is_same_pass(theirs: Sequence[Visit], ours: Sequence[Visit], places: Sequence[Place], waits: bool) -> bool:
    """Whether each loop is in the same pass: its counters say so, or no pass can end without the failed rank."""

    def needs_the_failed_rank(level: int, within: ast.AST) -> bool:
        return waits and _always_comes_here(places[level:], within)

    for level, (their, our) in enumerate(zip(theirs, ours, strict=False)):
        if not their.called_once and not needs_the_failed_rank(level, places[level].scope):
            return False
        for loop, their_count, our_count in zip(places[level].loops, their.counters, our.counters, strict=False):
            if their_count != our_count:
                return False
            if not their_count and not needs_the_failed_rank(level, loop):
                return False
    return True


def _always_comes_here(places: Sequence[Place], within: ast.AST) -> bool:
    """Whether every pass through this loop or function leads through these calls to the innermost place."""
    outermost, *called = places
    return outermost.is_always_reached(within) and all(place.is_always_reached(place.scope) for place in called)


def _counters(loop: ast.AST, variables: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the values of a `for` loop's integer variables. A `while` loop has none."""
    if not isinstance(loop, (ast.For, ast.AsyncFor)):
        return ()
    values = [variables.get(node.id) for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    return tuple(value for value in values if type(value) is int)


def _variables(frame: FrameType) -> Mapping[str, Any]:
    own = dict.fromkeys(frame.f_code.co_varnames)  # a local variable without a value still hides a global one
    return collections.ChainMap(locals_of(frame), own, frame.f_globals)


def _paths_in(node: ast.AST, variables: Mapping[str, Any]) -> Iterator[str]:
    """Yield the longest paths that lead to a tensor, and the items of a container that is passed on whole."""
    if isinstance(node, _PATHS) and root_of(node) and isinstance(node.ctx, ast.Load):
        with contextlib.suppress(LookupError):
            value = look_up(node, variables)
            path = ast.unparse(node)
            if issubclass(type(value), collections.UserDict):
                value = vars(value).get("data")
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
    """Describe those of the paths that lead to a tensor."""
    tensors = []
    for path in paths:
        try:
            value = look_up(ast.parse(path, mode="eval").body, variables)
        except (LookupError, SyntaxError):  # a comprehension has a variable named `.0`
            continue
        if issubclass(type(value), torch.Tensor):
            tensors.append(tensor_info(path, value))
        if len(tensors) == _MAX_TENSORS:
            break
    return tuple(tensors)


def tensor_info(name: str, tensor: Any) -> TensorInfo:
    """Describe a tensor without running any of the user's code."""
    with without_torch_function():
        try:
            shape = "[?]" if torch.nn.parameter.is_lazy(tensor) else str(list(tensor.shape))
        except RuntimeError:  # a nested tensor has none
            shape = "[?]"
        return TensorInfo(name, shape, str(tensor.dtype).removeprefix("torch."), tensor.device.type)
