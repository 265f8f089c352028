"""Compares a value across ranks. Checksums travel first, and tensors only between ranks."""

from __future__ import annotations

import ast
import collections
import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nbdist._guard.guard import Guard
from nbdist._process.background import POLL_SECONDS
from nbdist._process.scope import Expression, describe_error, visible_variables
from nbdist._protocol.comparison import Comparison, Entry, Variant
from nbdist._protocol.ranks import name_ranks
from nbdist._protocol.requests import Refusal
from nbdist._torch.tensors import is_dtensor
from nbdist._training import events
from nbdist._training.checks.stopping.store import CellStore
from nbdist._training.looks.look import Look
from nbdist._training.models.shards import peers_of
from nbdist._training.values.fingerprint import Leaf, Opaque, checksum_of, leaves_of, name_of
from nbdist._training.values.module_state import unsaved_state
from nbdist._training.values.tensors import is_finite, is_sharded, local_part
from nbdist._training.values.walker import PathStep

_MAX_MEASURED = 50
_MAX_PROBLEMS = 4
_SECONDS_FOR_THE_PEERS = 10.0
_KEY = "diff"
_ELEMENTS_PER_BROADCAST = 1 << 22
_ATTRIBUTE = "attribute of a module"


class _Summary(NamedTuple):
    description: str
    checksum: str = ""
    non_finite: str = ""
    is_tensor: bool = False
    shard: tuple[int, ...] | None = None
    """If it is a shard, the ranks that hold the same one."""
    opaque: bool = False


_MISSING = _Summary("missing")
_Variants = list[tuple[_Summary, list[int]]]


def compare_expression(
    text: str, namespace: dict[str, Any], device: torch.device, guard: Guard, cell: int
) -> Comparison | Refusal:
    """Evaluate and compare. If only some ranks have a value, all return a Refusal, so that none is left waiting."""
    expression = Expression(text)
    variables = visible_variables(namespace)
    # The names come first, since the peers of a rank that lacks one might communicate in the expression.
    undefined = expression.undefined_in(variables)
    refusal = _refusal(f"`{undefined[0]}` is not defined" if undefined else "")
    if refusal:
        return refusal
    evaluation = _Evaluation(guard, cell)
    with Look(may_communicate=True) as look:
        try:
            with evaluation.telling_the_peers():
                value = look.evaluate(expression, variables)
        except Exception as error:
            refusal = _refusal(describe_error(error)) if evaluation.has_ended_everywhere() else None
            if refusal is None:
                raise
            return refusal
        return _refusal("") or compare(text, _by_name(expression, value), device)


class _Evaluation:
    """Tells a rank whose expression has failed whether its peers can be told, or may wait in the expression itself."""

    def __init__(self, guard: Guard, cell: int) -> None:
        self._guard = guard
        self._store = CellStore(guard, cell)
        self._has_posted = False

    @contextlib.contextmanager
    def telling_the_peers(self) -> Iterator[None]:
        try:
            with events.operation.intercept(lambda record, caller, arguments: self._post(communicates=True)):
                yield
        finally:
            self._post(communicates=False)

    def has_ended_everywhere(self) -> bool:
        """Wait until every rank has ended it. False once one communicates in it, or is too slow."""
        deadline = time.monotonic() + _SECONDS_FOR_THE_PEERS
        while time.monotonic() < deadline:
            communicates = self._store.read(_KEY)
            if any(communicates.values()):
                return False
            if len(communicates) == self._guard.plan.world_size:
                return True
            self._guard.check()
            time.sleep(POLL_SECONDS)
        return False

    def _post(self, communicates: bool) -> None:
        if not self._has_posted:
            self._has_posted = True
            self._store.post(_KEY, communicates)


def _refusal(own_problem: str) -> Refusal | None:
    """Exchange the ranks' problems. None if there are none, or if all have one, which a traceback shows best."""
    problems = _all_gather(own_problem)
    if all(problems) or not any(problems):
        return None
    ranks_by_problem = collections.defaultdict(list)
    for rank, problem in enumerate(problems):
        if problem:
            ranks_by_problem[problem].append(rank)
    parts = [f"on {name_ranks(ranks)}, {problem}" for problem, ranks in ranks_by_problem.items()]
    return Refusal(f"nothing was compared: {'; '.join(parts[:_MAX_PROBLEMS])}. %dist_peek shows what each rank has")


def _by_name(expression: Expression, value: Any) -> Any:
    """Label the values of `model, optimizer` as they were written, and not by their positions."""
    tree = expression.tree.body
    if not isinstance(tree, (ast.Tuple, ast.List)) or any(isinstance(each, ast.Starred) for each in tree.elts):
        return value
    names = [ast.unparse(each) for each in tree.elts]
    if len(set(names)) < len(names):
        return value
    return dict(zip(names, value, strict=True))


def compare(expression: str, value: object, device: torch.device) -> Comparison:
    """Compare the value leaf by leaf. Every rank must call this, and each gets the same result."""
    leaves = leaves_of(value, _unsaved_parts)
    everyone = _all_gather({path: _summarise(leaf) for path, leaf in leaves.items()})
    entries: list[Entry] = []
    uncompared: list[str] = []
    equal = 0
    sharded = 0
    replicated = 0
    has_modules = False
    for path in dict.fromkeys(path for summaries in everyone for path in summaries):
        name = name_of(path) or expression
        summaries = {rank: each.get(path, _MISSING) for rank, each in enumerate(everyone)}
        first = summaries[0]
        if first.opaque and len(set(summaries.values())) == 1:
            uncompared.append(f"{name} ({first.description})")
            continue

        is_shard = any(summary.shard is not None for summary in summaries.values())
        replicas = _replicas_of_shards(summaries) if is_shard else [summaries]
        differing = [variants for variants in map(_variants, replicas) if len(variants) > 1]
        for variants in differing:
            gaps = _largest_differences(leaves.get(path), variants, device) if len(entries) < _MAX_MEASURED else {}
            entries.append(_entry(f"{name} (copies of one shard)" if is_shard else name, variants, gaps))
        shown = {rank for variants in differing for _, ranks in variants for rank in ranks}
        if any(summary.non_finite for rank, summary in summaries.items() if rank not in shown):
            entries.append(_entry(name, _variants(summaries), {}, is_shard))

        is_attribute = any(step.kind == _ATTRIBUTE for step in path)
        has_modules = has_modules or is_attribute
        if differing:
            continue
        if is_shard and replicas:
            replicated += 1
        elif is_shard:
            sharded += 1
        elif not is_attribute:  # those are many, and would swamp the count
            equal += 1
    return Comparison(expression, equal, sharded, tuple(entries), tuple(uncompared), replicated, has_modules)


def _all_gather(own: Any) -> list[Any]:
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return everyone


def _unsaved_parts(module: torch.nn.Module) -> list[tuple[PathStep, Any]]:
    """Return what the module's state_dict leaves out. A buffer goes by the key that it would have there."""
    parts = []
    for each in unsaved_state(module):
        kind = "str" if each.is_buffer else _ATTRIBUTE
        parts.append((PathStep(each.path, kind), each.value))
    for name, parameter in module.named_parameters():
        parts.append((PathStep(f"{name}.requires_grad", _ATTRIBUTE), parameter.requires_grad))
    return parts


def _variants(summaries: dict[int, _Summary]) -> _Variants:
    """Group the ranks by what they hold. The most common finite value comes first."""
    holders = collections.defaultdict(list)
    for rank, summary in summaries.items():
        holders[summary].append(rank)
    return sorted(holders.items(), key=lambda item: (bool(item[0].non_finite), -len(item[1])))


def _replicas_of_shards(summaries: dict[int, _Summary]) -> list[dict[int, _Summary]]:
    """Return each group of ranks that should hold the same shard, as under hybrid sharding."""
    groups: dict[tuple[int, ...], dict[int, _Summary]] = collections.defaultdict(dict)
    for rank, summary in summaries.items():
        if summary.shard:
            groups[summary.shard][rank] = summary
    return [group for group in groups.values() if len(group) > 1]


def _entry(name: str, variants: _Variants, gaps: dict[int, float], is_sharded: bool = False) -> Entry:
    found = (Variant(tuple(ranks), each.description, gaps.get(ranks[0]), each.non_finite) for each, ranks in variants)
    return Entry(name, tuple(found), is_sharded)


def _holders_of_shard(tensor: Any) -> tuple[int, ...] | None:
    """Return the ranks that hold the same shard as this one, as far as the tensor says. None if it is not sharded."""
    if not is_sharded(tensor):
        return None
    return peers_of(tensor) if is_dtensor(tensor) else ()


def _summarise(leaf: Leaf) -> _Summary:
    if isinstance(leaf, Opaque):
        return _Summary(leaf.reason, opaque=True)
    if isinstance(leaf, str):
        return _Summary(leaf if len(leaf) < 60 else f"{leaf[:57]}…", checksum_of(leaf))
    description = f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}"
    return _Summary(description, checksum_of(leaf), _non_finite(local_part(leaf)), True, _holders_of_shard(leaf))


def _non_finite(tensor: torch.Tensor) -> str:
    """Say how many NaNs and infinities the tensor has, and where the first ones are."""
    if is_finite(tensor):
        return ""
    phrases = []
    for name, mask in (("NaN", tensor.isnan()), ("inf", tensor.isinf())):
        if mask.any():
            first = [int(index) for index in torch.unravel_index(mask.byte().argmax(), mask.shape)]
            phrases.append(f"{int(mask.sum())} {name}, first at {first}")
    return ", ".join(phrases)


def _largest_differences(leaf: Any, variants: _Variants, device: torch.device) -> dict[int, float]:
    """Return how far each rank's tensor is from the first variant, for the ranks whose shape and dtype allow that."""
    reference, reference_ranks = variants[0]
    comparable = []
    for summary, ranks in variants:
        if summary.is_tensor and summary.description == reference.description:
            comparable += ranks
    others = [rank for rank in comparable if rank not in reference_ranks]
    if not reference.is_tensor or not others:
        return {}
    own = local_part(leaf).flatten() if dist.get_rank() in comparable else None
    everyone = _all_gather(_largest_difference_from(reference_ranks[0], own, device))
    return {rank: everyone[rank] for rank in others}


def _largest_difference_from(source: int, own: torch.Tensor | None, device: torch.device) -> float:
    """Broadcast the source's tensor in chunks, and compare. A rank without one takes part with zeros."""
    header: list[Any] = [0, False] if own is None else [own.numel(), own.is_complex()]
    dist.broadcast_object_list(header, src=source)
    size, is_complex = header
    dtype = torch.complex128 if is_complex else torch.float64
    largest = 0.0
    for start in range(0, size, _ELEMENTS_PER_BROADCAST):
        length = min(_ELEMENTS_PER_BROADCAST, size - start)
        if own is None:
            ours = torch.zeros(length, dtype=dtype, device=device)
        else:
            ours = own[start : start + length].to(device, dtype)
        theirs = ours.clone()
        dist.broadcast(theirs, src=source)
        gaps = (ours - theirs).abs().nan_to_num(0.0, math.inf)
        largest = max(largest, float(gaps.max()))
    return largest
