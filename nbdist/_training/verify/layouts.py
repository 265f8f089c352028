"""Which part of a whole tensor a rank holds. For a tensor that was split by hand, the values tell."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from nbdist._protocol.sharding import Ranges

_SAMPLES = 256
_MAX_CANDIDATES = 1 << 14
_MAX_FUSED = 8
_MAX_SLIDES = 64


class Part(NamedTuple):
    ranges: tuple[Ranges, ...]
    """The indices along each dimension."""
    is_flat: bool = False
    """They index the flattened tensor."""

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Part:
        return cls(tuple(((0, length),) for length in shape))

    @property
    def elements(self) -> int:
        return math.prod(sum(stop - start for start, stop in runs) for runs in self.ranges)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.is_flat:
            tensor = tensor.reshape(-1)
        for dimension, runs in enumerate(self.ranges):
            if len(runs) == 1:
                start, stop = runs[0]
                tensor = tensor.narrow(dimension, start, stop - start)
            else:
                tensor = tensor.index_select(dimension, _indices(runs).to(tensor.device))
        return tensor

    def write(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """Put the values in their place in a contiguous tensor."""
        if all(len(runs) == 1 for runs in self.ranges):
            self.of(whole).copy_(values)
        elif self.elements:
            grid = torch.meshgrid(*(_indices(runs).to(whole.device) for runs in self.ranges), indexing="ij")
            whole[grid] = values.to(whole.device)


def likely_parts(whole: torch.Tensor, piece: torch.Tensor, offsets: Sequence[int] = ()) -> list[Part]:
    """Return the parts of `whole` that `piece` is most like, up to a factor. There are several only if they tie.

    `offsets` are further places at which a piece may begin, such as the ends of the other ranks' pieces.
    """
    if piece.shape == whole.shape and piece.numel():
        return [Part.whole(whole.shape)]
    return _best_parts(whole, piece, offsets)[1]


def likeness_of(whole: torch.Tensor, piece: torch.Tensor) -> float:
    """Return about the cosine between the piece and the part that it is most like. It is 2 if they are equal."""
    return _best_parts(whole, piece, ())[0]


def _best_parts(whole: torch.Tensor, piece: torch.Tensor, offsets: Sequence[int]) -> tuple[float, list[Part]]:
    is_flat = piece.dim() == 1 and whole.dim() > 1
    shape = (whole.numel(),) if is_flat else tuple(whole.shape)
    if len(shape) != piece.dim() or not piece.numel():
        return 0.0, []
    if any(length > limit for length, limit in zip(piece.shape, shape, strict=True)):
        return 0.0, []
    if not shape:
        return 1.0, [Part.whole(shape)]

    choices = [_splits(limit, length, tuple(offsets)) for length, limit in zip(piece.shape, shape, strict=True)]
    if math.prod(map(len, choices)) > _MAX_CANDIDATES:
        return 0.0, []
    likeness = _likeness(whole, shape, piece, choices)
    best = (likeness >= likeness.max() - 1e-9).nonzero().tolist()
    parts = [tuple(_runs(choice[index]) for choice, index in zip(choices, each, strict=True)) for each in best]
    return float(likeness.max()), [Part(ranges, is_flat) for ranges in parts]


def part_by_lookup(whole: torch.Tensor, piece: torch.Tensor) -> Part | None:
    """Find each row or column of the piece in `whole`, in any order. That serves any fused or interleaved weight."""
    if whole.dim() != piece.dim():
        return None
    shorter = [dimension for dimension in range(whole.dim()) if piece.shape[dimension] != whole.shape[dimension]]
    if len(shorter) != 1 or not piece.numel():
        return None
    (dimension,) = shorter

    def signatures(tensor: torch.Tensor) -> list[tuple[float, ...]]:
        rows = tensor.movedim(dimension, 0).reshape(tensor.shape[dimension], -1)
        return list(map(tuple, rows[:, :16].to(piece.dtype).tolist()))

    positions = {signature: position for position, signature in enumerate(signatures(whole))}
    found = [positions.get(signature, -1) for signature in signatures(piece)]
    if -1 in found or len(set(found)) < len(found):
        return None
    ranges = list(Part.whole(whole.shape).ranges)
    ranges[dimension] = _runs(torch.tensor(found))
    return Part(tuple(ranges))


def _likeness(
    whole: torch.Tensor, shape: tuple[int, ...], piece: torch.Tensor, choices: Sequence[torch.Tensor]
) -> torch.Tensor:
    """Return the cosine between samples of the piece and of each candidate, with a dimension for each of `choices`."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randint(piece.numel(), (_SAMPLES,), generator=generator, device="cpu")
    coordinates = torch.unravel_index(samples, piece.shape)
    positions = torch.zeros(_SAMPLES, dtype=torch.int64, device="cpu")
    for length, choice, coordinate in zip(shape, choices, coordinates, strict=True):
        positions = positions.unsqueeze(-2) * length + choice[:, coordinate]
    ours = piece.take(samples.to(piece.device)).cpu().double().nan_to_num(0.0, 0.0, 0.0)
    theirs = whole.take(positions.to(whole.device)).cpu().double().nan_to_num(0.0, 0.0, 0.0)
    cosines = (theirs @ ours) / (theirs.norm(dim=-1) * ours.norm())
    # Of candidates that point the same way, as constants do, the one with the same values comes first.
    is_equal = (theirs == ours).all(-1)
    likeness: torch.Tensor = cosines.nan_to_num(0.0) + is_equal
    return likeness


@functools.lru_cache(maxsize=256)
def _splits(whole: int, length: int, offsets: tuple[int, ...]) -> torch.Tensor:
    """Return the usual ways to take `length` of `whole` indices, each as a row."""
    own = torch.arange(length, device="cpu")
    slack = whole - length
    starts = {*range(0, slack + 1, length), *range(slack, -1, -length), *offsets}
    if slack <= _MAX_SLIDES:
        starts.update(range(slack + 1))
    rows = [own + start for start in sorted(starts) if start <= slack]

    count, remainder = divmod(whole, length)
    if count > 1 and not remainder:
        # Each of several fused tensors is split by itself. With as many as there are indices, that is `[rank::count]`.
        for fused in {*range(2, _MAX_FUSED + 1), length}:
            if length % fused == 0:
                block = length // fused
                rows += [own // block * count * block + index * block + own % block for index in range(count)]
        if length % 2 == 0:  # causal attention balances its load with one chunk from each end
            half = own[: length // 2]
            rows += [
                torch.cat([half + start, half + whole - start - len(half)]) for start in range(0, whole // 2, len(half))
            ]
    return torch.stack(rows).unique(dim=0)  # type: ignore[no-any-return]


def _indices(runs: Ranges) -> torch.Tensor:
    indices = list(itertools.chain.from_iterable(itertools.starmap(range, runs)))
    return torch.tensor(indices, dtype=torch.int64, device="cpu")


def _runs(indices: torch.Tensor) -> Ranges:
    breaks = ((indices[1:] != indices[:-1] + 1).nonzero().flatten() + 1).tolist()
    starts = indices[[0, *breaks]].tolist()
    lengths = [stop - start for start, stop in itertools.pairwise([0, *breaks, len(indices)])]
    return tuple((start, start + length) for start, length in zip(starts, lengths, strict=True))
