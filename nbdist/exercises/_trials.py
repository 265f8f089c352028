"""Runs an answer on every rank, with one set of inputs after the other, and collects what went wrong."""

from __future__ import annotations

import collections
import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from nbdist._guard import events
from nbdist._guard.records import Record
from nbdist._torch import handles
from nbdist._torch.c10d_operators import KINDS
from nbdist.exercises._feedback import (
    describe_difference,
    describe_dropped,
    describe_excess,
    describe_failure,
    describe_oversize,
)

Cases = Callable[[int], Iterable[Sequence[Any]]]


def check_exercise(
    answer: Callable[..., object],
    cases: Cases,
    expected: Callable[[list[Any]], object],
    *,
    max_calls: Mapping[str, int] | None = None,
    max_numbers: int | None = None,
    keep_inputs: bool = False,
    tolerance: float = 1e-4,
) -> None:
    """Try `answer` on several inputs, and print one verdict for all ranks. Every rank must call this.

    `cases(telling)` yields lists with one input for each rank. It is called for each rank in turn, and should give
    that rank the value that decides the result. A tuple stands for several arguments.
    `expected(inputs)` is given such a list, and returns what `answer` should return on this rank.
    `max_calls`, such as `{"all_reduce": 1}`, lists all the operations that one call of `answer` may use.
    `max_numbers` is the most that the input or the output of any one operation may hold.
    `keep_inputs` refuses an answer that changes its arguments.

    An answer that raises or hangs ends the cell, with the usual report.
    """
    _require_functions(answer, cases, expected)
    _require_limits(max_calls, max_numbers, tolerance)
    if not dist.is_initialized():
        raise RuntimeError("check_exercise runs on the ranks: begin the cell with %%distributed")

    with record_operations() as own_calls:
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
        with (
            _seeded(seed),
            record_operations() as calls,
            _record_sizes() as sizes,
            _record_asynchronous() as begun,
            handles.collecting_awaited() as awaited,
            events.operation.intercept(_hide_scratch_values),
        ):
            result = answer(*arguments)

        # This comes first, since what such an answer returns is a matter of luck.
        fault = describe_dropped(begun, len(awaited))
        if not fault:
            fault = describe_difference(result, wanted, tolerance)
        if not fault and max_calls is not None:
            fault = describe_excess(collections.Counter(calls), max_calls)
        if not fault and max_numbers is not None:
            fault = describe_oversize(sizes, max_numbers)
        if not fault and keep_inputs and describe_difference(given, _load(trial)[rank], tolerance=0):
            fault = (
                "the result is right, but the answer has changed its input. Work on a copy, such as `.clone()` makes"
            )
        faults = _gather_faults(fault)
        if any(faults):
            verdict = describe_failure(number, len(trials), _load(trial), faults)
            break
    if rank == 0:
        print(verdict)


def _gather_faults(fault: str) -> list[str]:
    faults = [""] * dist.get_world_size()
    try:
        dist.all_gather_object(faults, fault)
    except BaseException:
        # The report of a hang names this operation, which the student has not written.
        print("This rank had returned from the answer. It was waiting for the others in the checker's own all_gather.")
        raise
    return faults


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
            yielded = cases(telling)
            if not isinstance(yielded, Iterable):
                raise TypeError(
                    f"cases({telling}) returned {yielded!r:.80}. It must `yield` a list of inputs for each trial"
                )
            for inputs in yielded:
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
def record_operations() -> Iterator[list[str]]:
    """Give a list that gains the name of each operation, such as "send", that this rank begins within the block."""
    names: list[str] = []

    def note(record: Record, *_: object) -> None:
        names.append(_plain_name(record.name))

    with events.operation.intercept(note):
        yield names


@contextlib.contextmanager
def _record_sizes() -> Iterator[list[tuple[str, int]]]:
    """Like `record_operations`, with how many numbers the larger of each one's input and output holds."""
    sizes: list[tuple[str, int]] = []

    def note(record: Record, _: object, arguments: Sequence[Any]) -> None:
        size = max(_count_numbers(argument) for argument in arguments)
        sizes.append((_plain_name(record.name), size))

    with events.operation.intercept(note):
        yield sizes


@contextlib.contextmanager
def _record_asynchronous() -> Iterator[list[str]]:
    """Like `record_operations`, for those whose handle the answer gets."""
    names: list[str] = []

    def note(record: Record, caller: FrameType | None, _: object) -> None:
        if handles.is_users_asynchronous_call(caller, record.device):
            names.append(_plain_name(record.name))

    with events.operation.intercept(note):
        yield names


def _count_numbers(argument: object) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.numel()
    if isinstance(argument, list):
        return sum(_count_numbers(part) for part in argument)
    return 0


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


def _require_functions(answer: object, cases: object, expected: object) -> None:
    if not callable(answer):
        raise TypeError(f"answer must be a function, not {answer!r:.80}. Pass its name, without calling it")
    if not callable(cases):
        raise TypeError(f"cases must be a function, not {cases!r:.80}. For fixed trials, pass `lambda telling: trials`")
    if not callable(expected):
        raise TypeError(
            f"expected must be a function, not {expected!r:.80}. For a fixed result, pass `lambda inputs: result`"
        )


def _require_limits(max_calls: object, max_numbers: object, tolerance: object) -> None:
    if max_calls is not None:
        if not isinstance(max_calls, Mapping) or not all(map(_is_count, max_calls.values())):
            raise TypeError(f"max_calls must be a dict of counts, such as {{'all_reduce': 1}}, not {max_calls!r:.80}")
        _require_known_operations(max_calls)
    if max_numbers is not None and not _is_count(max_numbers):
        raise TypeError(f"max_numbers must be a count, such as 8, or None for no limit, not {max_numbers!r:.80}")
    if not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise TypeError(f"tolerance must be a number, such as 1e-4, or 0 for equality, not {tolerance!r:.80}")


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0


def _require_known_operations(names: Iterable[str]) -> None:
    known = sorted({_plain_name(kind.name) for kind in KINDS.values()})
    for name in names:
        if name not in known:
            raise ValueError(f"max_calls cannot count {name!r}. It knows {', '.join(known)}")
