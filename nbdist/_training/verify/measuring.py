"""Measures the ranks' pieces of a tensor against the reference's."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from nbdist._protocol.verification import Measurement, Noise, Overlap
from nbdist._training.verify.layouts import Part
from nbdist._training.verify.rounding import epsilon_of

# Sums in float64 keep a residual of 1e-7 beside a factor of 4. On a CPU, a chunk of them should stay in the cache.
_CHUNK_ON_A_CPU = 1 << 16
_CHUNK_ON_A_GPU = 1 << 22


class Piece(NamedTuple):
    rank: int
    parts: tuple[Part, ...]
    """Where it lies: in the reference, and then within that part."""
    checksum: str
    load: Callable[[], torch.Tensor]


def measure(
    reference: torch.Tensor, pieces: Sequence[Piece], noise: Noise, epsilon: float, with_shifts: bool = False
) -> Measurement:
    """Pieces that are equal bit for bit are loaded and measured once."""
    by_place: dict[tuple[Part, ...], dict[str, list[Piece]]] = collections.defaultdict(dict)
    for piece in pieces:
        by_place[piece.parts].setdefault(piece.checksum, []).append(piece)

    overlap_of = _overlap_with_shift if with_shifts else overlap
    overlaps: list[Overlap] = []
    sums = []
    for parts, variants in by_place.items():
        expected = reference
        for part in parts:
            expected = part.of(expected)
        total: torch.Tensor | float = 0.0
        for equal in variants.values():
            values = equal[0].load().to(reference.device)
            epsilon = max(epsilon, epsilon_of(values.dtype))
            overlaps.append(overlap_of(values, expected, tuple(piece.rank for piece in equal)))
            if len(variants) > 1:
                total = values.to(torch.promote_types(values.dtype, torch.float32)) + total
        if isinstance(total, torch.Tensor):
            ranks = tuple(sorted({piece.rank for equal in variants.values() for piece in equal}))
            sums.append(dataclasses.replace(overlap_of(total, expected, ranks), terms=len(variants)))
        else:
            sums.append(overlaps[-1])

    has_sums = any(each.terms > 1 for each in sums)
    coverage = min(1.0, sum(parts[-1].elements for parts in by_place) / max(reference.numel(), 1))
    epsilon = max(epsilon, epsilon_of(reference.dtype))
    is_split = any(parts[-1].elements < reference.numel() for parts in by_place)
    return Measurement(tuple(overlaps), tuple(sums) if has_sums else (), noise, epsilon, coverage, is_split)


def overlap(values: torch.Tensor, expected: torch.Tensor, ranks: tuple[int, ...] = ()) -> Overlap:
    sums = _sums(values, expected)
    if not all(map(math.isfinite, sums)):
        # An infinity in the same place, as in a mask, is no difference.
        is_shared = (values == expected) & expected.isinf()
        sums = _sums(values.masked_fill(is_shared, 0), expected.nan_to_num(0.0, 0.0, 0.0))
    reference, along, distance = sums
    if not math.isfinite(distance):
        return Overlap(ranks, reference, 0.0, math.inf)
    return Overlap(ranks, reference, along, distance)


def _overlap_with_shift(values: torch.Tensor, expected: torch.Tensor, ranks: tuple[int, ...] = ()) -> Overlap:
    found = overlap(values, expected, ranks)
    rows = values.numel() // values.shape[-1]
    if rows == 1 or not values.is_floating_point() or not 0 < found.distance < math.inf:
        return found
    sums = (values - expected).reshape(rows, -1).sum(0, dtype=torch.float32).double()
    return dataclasses.replace(found, shift=float(sums.dot(sums)) / rows)


def relative_distance(values: torch.Tensor, expected: torch.Tensor) -> float:
    found = overlap(values.to(expected.device), expected)
    if not found.distance:
        return 0.0
    return math.sqrt(found.distance / found.reference) if found.reference else math.inf


def with_noise_of(noise: Noise, moved: torch.Tensor | None, expected: torch.Tensor | None) -> Noise:
    """Return the larger of that noise and of how far a perturbed run has moved the tensor."""
    if moved is None or expected is None:
        return noise
    if moved.shape != expected.shape:  # a router has tipped over, and then the tensor can show nothing
        return Noise(math.inf, math.inf)
    found = overlap(moved, expected)
    if not found.reference:
        return noise
    distance = math.sqrt(found.distance / found.reference)
    return Noise(max(noise.distance, distance), max(noise.scale, abs(found.along) / found.reference))


def _sums(values: torch.Tensor, expected: torch.Tensor) -> list[float]:
    chunk = _CHUNK_ON_A_CPU if expected.is_cpu else _CHUNK_ON_A_GPU
    totals = torch.zeros(3, dtype=torch.float64, device=expected.device)
    for ours, theirs in zip(_flat(values).split(chunk), _flat(expected).split(chunk), strict=True):
        reference = theirs.double()
        difference = ours.double() - reference
        totals += torch.stack([reference.dot(reference), difference.dot(reference), difference.dot(difference)])
    return totals.tolist()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)
