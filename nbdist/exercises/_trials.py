"""Runs an answer on every rank, with one set of inputs after the other, and collects what went wrong."""

from __future__ import annotations

import collections
import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import events
from nbdist._guard.records import Record
from nbdist._torch.c10d_operators import KINDS
from nbdist.exercises._feedback import describe_difference, describe_excess, describe_failure

Cases = Callable[[int], Iterable[Sequence[Any]]]


def check_exercise(
    answer: Callable[..., object],
    cases: Cases,
    expected: Callable[[list[Any]], object],
    *,
    max_calls: Mapping[str, int] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Try `answer` on several inputs, and print one verdict for all ranks. Every rank must call this.

    `cases(telling)` yields lists with one input for each rank. It is called for each rank in turn, and should give
    that rank the value that decides the result. A tuple stands for several arguments.
    `expected(inputs)` is given such a list, and returns what `answer` should return on this rank.
    `max_calls`, such as `{"all_reduce": 1}`, lists all the operations that one call of `answer` may use.

    An answer that raises or hangs ends the cell, with the usual report.
    """
    if not dist.is_initialized():
        raise RuntimeError("check_exercise runs on the ranks: begin the cell with %%distributed")
    if max_calls is not None:
        _require_known_operations(max_calls)

    with _counting_operations() as own_calls:
        trials = _share_trials(cases)
    if not own_calls:
        raise RuntimeError("check_exercise cannot see an answer's operations: it needs a pool without --no-guard")

    rank = dist.get_rank()
    world_size = dist.get_world_size()
    verdict = f"Correct. Every rank was right in all {len(trials)} trials."
    for number, trial in enumerate(trials, start=1):
        # Equal seeds would let ranks agree without communicating.
        seed = number * world_size + rank
        with _seeded(seed):
            wanted = expected(_load(trial))
        given = _load(trial)[rank]
        arguments = given if isinstance(given, tuple) else (given,)
        with _seeded(seed), _counting_operations() as calls, events.operation.intercept(_hide_scratch_values):
            result = answer(*arguments)

        fault = describe_difference(result, wanted, tolerance)
        if not fault and max_calls is not None:
            fault = describe_excess(calls, max_calls)
        faults = [""] * world_size
        dist.all_gather_object(faults, fault)
        if any(faults):
            verdict = describe_failure(number, len(trials), _load(trial), faults)
            break
    if rank == 0:
        print(verdict)


def _share_trials(cases: Cases) -> list[bytes]:
    """Make the inputs on rank 0 alone, so that the ranks agree on them however they are drawn."""
    shared: list[Any] = [_make_trials(cases) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(shared, src=0)
    return list(shared[0])


def _make_trials(cases: Cases) -> list[bytes]:
    world_size = dist.get_world_size()
    trials = []
    for telling in range(world_size):
        with _seeded(telling):
            for inputs in cases(telling):
                if not isinstance(inputs, list) or len(inputs) != world_size:
                    raise ValueError(
                        f"cases({telling}) must yield lists with one input for each of the {world_size} ranks,"
                        f" but yielded {inputs!r:.80}"
                    )
                trials.append(_save(inputs))
    if not trials:
        raise ValueError("cases yielded nothing, so there is nothing to check the answer with")
    return trials


def _save(inputs: list[Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save(inputs, buffer)
    return buffer.getvalue()


def _load(trial: bytes) -> list[Any]:
    """Return a new copy of the inputs, which may be overwritten. What was on rank 0's GPU comes to this rank's."""

    def to_own_gpu(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else None

    return list(torch.load(io.BytesIO(trial), map_location=to_own_gpu, weights_only=False))


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators, and put their states back afterwards."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


@contextlib.contextmanager
def _counting_operations() -> Iterator[collections.Counter[str]]:
    calls: collections.Counter[str] = collections.Counter()

    def count(record: Record, *_: object) -> None:
        calls[_plain_name(record.name)] += 1

    with events.operation.intercept(count):
        yield calls


def _hide_scratch_values(record: Record, _: object, arguments: Sequence[Any]) -> None:
    """Have a `reduce` work on copies, except at its destination.

    gloo uses the other ranks' tensors as scratch space, and often leaves the result in them. A `reduce` would then pass
    for an `all_reduce`, until it runs on NCCL.
    """
    if record.name == "reduce" and record.root != dist.get_rank():
        tensors = arguments[0]
        tensors[:] = [tensor.clone() for tensor in tensors]


def _plain_name(operation: str) -> str:
    """Give the variants of an operation one name: `all_gather_into_tensor` is an `all_gather`."""
    return re.sub(r"_(coalesced|into_tensor|tensor|single)$", "", operation)


def _require_known_operations(names: Iterable[str]) -> None:
    known = sorted({_plain_name(kind.name) for kind in KINDS.values()})
    for name in names:
        if name not in known:
            raise ValueError(f"max_calls cannot count {name!r}. It knows {', '.join(known)}")
