"""Compares a result with the right one, and words the verdict. Nothing here communicates."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence

import torch

from nbdist._protocol.ranks import name_ranks

_MAX_NUMBERS = 6
_MAX_RANKS = 8
_MAX_CHARACTERS = 100


def describe_difference(result: object, wanted: object, tolerance: float, name: str = "the result") -> str:
    """Say how the result first differs from what is wanted, or return "" if it does not."""
    if isinstance(wanted, torch.Tensor | int | float):
        return _describe_numbers(result, wanted, tolerance, name)

    if isinstance(wanted, Mapping):
        if not isinstance(result, Mapping) or result.keys() != wanted.keys():
            return f"{name} is {_show(result)}, but should be a dict with the keys {list(wanted)}"
        parts = [(result[key], wanted[key], f"`{key}`") for key in wanted]
    elif isinstance(wanted, list | tuple):
        if not isinstance(result, list | tuple) or len(result) != len(wanted):
            return f"{name} is {_show_type(result)}, but should be {_show_type(wanted)}"
        parts = [(result[index], part, f"item {index} of {name}") for index, part in enumerate(wanted)]
    elif wanted is None or isinstance(wanted, str):
        is_equal = isinstance(result, type(wanted)) and result == wanted
        return "" if is_equal else f"{name} is {_show(result)}, but should be {_show(wanted)}"
    else:
        raise TypeError(
            f"cannot compare a {type(wanted).__name__}. What `expected` returns, and the inputs under `keep_inputs`,"
            " may be tensors, numbers, text and None, and lists, tuples and dicts of these"
        )

    for part, wanted_part, part_name in parts:
        if difference := describe_difference(part, wanted_part, tolerance, part_name):
            return difference
    return ""


def _describe_numbers(result: object, wanted: torch.Tensor | float, tolerance: float, name: str) -> str:
    plainly = f"{name} is {_show(result)}, but should be {_show(wanted)}"
    if result is None:
        return plainly
    if isinstance(result, list | tuple):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it may hold something other than numbers
            result = torch.tensor(result, dtype=torch.float64)
    if not isinstance(result, torch.Tensor | int | float):
        return f"{name} is {_show_type(result)}, but should be {_show_type(wanted)}"

    values = _as_doubles(result)
    wanted_values = _as_doubles(wanted)
    if values.shape != wanted_values.shape and not values.numel() == wanted_values.numel() == 1:
        return f"{name} has the shape {list(values.shape)}, but should have {list(wanted_values.shape)}"

    values = values.flatten()
    wanted_values = wanted_values.flatten()
    if not torch.as_tensor(wanted).is_floating_point():
        tolerance = 0.0
    is_close = _is_close(values, wanted_values, tolerance)
    if is_close.all():
        return ""

    if len(values) > _MAX_NUMBERS:
        first = int(is_close.logical_not().nonzero()[0])
        plainly = (
            f"{name} is wrong in {int(is_close.logical_not().sum())} of its {len(values)} numbers."
            f" The first of those is {values[first]:.6g}, but should be {wanted_values[first]:.6g}"
        )
    return plainly + _describe_pattern(values, wanted_values, tolerance)


def _describe_pattern(values: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> str:
    """Recognise a wrong order or a constant factor. A single number would always seem to have a factor."""
    if _is_close(values.sort().values, wanted.sort().values, tolerance).all():
        return ". The numbers are right, but their order is not"
    if wanted.count_nonzero() > 1:
        factor = values.dot(wanted) / wanted.dot(wanted)
        if factor.isfinite() and factor != 0 and _is_close(values, factor * wanted, tolerance).all():
            return f". Every number is {factor:.4g} times what it should be"
    return ""


def _as_doubles(numbers: torch.Tensor | float) -> torch.Tensor:
    if isinstance(numbers, torch.Tensor):
        return numbers.detach().cpu().double()
    return torch.tensor(numbers, dtype=torch.float64)


def _is_close(values: torch.Tensor, wanted: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Compare with a relative tolerance. Where terms cancel to nearly 0, their rounding is that of a typical number.

    That is the median, so that one huge number excuses little in the others.
    """
    sizes = wanted[wanted.isfinite() & (wanted != 0)].abs()
    typical = 0.0
    if len(sizes):
        typical = max(float(sizes.median()), float(sizes.max()) / 1000)
    return torch.isclose(values, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def describe_excess(calls: Mapping[str, int], max_calls: Mapping[str, int]) -> str:
    """Say which operation was called more often than the exercise allows, or return "" if none was."""
    allowed = " and ".join(f"{count} {name}" for name, count in max_calls.items()) or "no communication"
    for name, count in calls.items():
        if count > max_calls.get(name, 0):
            return f"the result is right, but it took {count} {name}. The exercise allows {allowed}"
    return ""


def describe_dropped(begun: Sequence[str], awaited: int) -> str:
    """Say that fewer handles were waited for than asynchronous operations begun, or return "" if none was dropped."""
    if awaited >= len(begun):
        return ""
    kinds = " and ".join(f"{count} {name}" for name, count in collections.Counter(begun).items())
    return (
        f"the answer began {kinds} without blocking, and waited for {awaited or 'none'}. Until a handle's `.wait()` "
        "has returned, the operation may still read or write its tensors"
    )


def describe_oversize(sizes: Sequence[tuple[str, int]], max_numbers: int) -> str:
    """Say which operation held more numbers than the exercise allows, or return "" if none did."""
    for name, size in sizes:
        if size > max_numbers:
            return f"the result is right, but its {name} held {size} numbers. The exercise allows {max_numbers}"
    return ""


def describe_failure(number: int, count: int, inputs: Sequence[object], faults: Sequence[str]) -> str:
    """Word the verdict on a trial. `faults` has each rank's, which is empty where the rank was right."""
    ranks_by_fault = collections.defaultdict(list)
    for rank, fault in enumerate(faults):
        ranks_by_fault[fault].append(rank)
    right_ranks = ranks_by_fault.pop("", [])

    lines = [f"Not yet. Trial {number} of {count} went wrong."]
    for fault, ranks in list(ranks_by_fault.items())[:_MAX_RANKS]:
        lines.append(f"On {name_ranks(ranks)}, {fault}.")
    if right_ranks:
        lines.append(f"It is right only on {name_ranks(right_ranks)}.")
    lines.append("The inputs were:")
    for rank, given in enumerate(inputs[:_MAX_RANKS]):
        lines.append(f"  rank {rank}: {_show(given)}")
    return "\n".join(lines)


def _show_type(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    if value is None:
        return "None"
    return f"the {type(value).__name__} {_show(value)}"


def _show(value: object) -> str:
    if isinstance(value, torch.Tensor):
        if value.numel() > _MAX_NUMBERS:
            return _show_type(value)
        return _show(value.tolist())
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | tuple):
        parts = [_show(part) for part in value[:_MAX_NUMBERS]]
        if len(value) > _MAX_NUMBERS:
            parts.append("…")
        brackets = "[{}]" if isinstance(value, list) else "({})"
        return brackets.format(", ".join(parts))
    text = " ".join(repr(value).split())
    return text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
