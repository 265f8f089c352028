"""Pictures of a mesh, and of a tensor cut into the ranks' slices. A rank has the same colour in both."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from markupsafe import Markup

from nbdist._protocol.ranks import name_ranks, span
from nbdist._protocol.sharding import Mesh, Shard
from nbdist._views.markup import join, tag

_COLOURS = 8
_WIDTH = 150
_HEIGHT = 96
_HEIGHT_OF_A_VECTOR = 28
_MAX_BOXES = 128
_LETTER_WIDTH = 6.5
_LETTER_HEIGHT = 11
_MAX_RANKS_DRAWN = 256

Box = tuple[float, float, float, float]


def colour(rank: int) -> str:
    """The colours shift by one in each round, so that the ranks of a mesh's column differ too."""
    return f"hue-{(rank + rank // _COLOURS) % _COLOURS}"


def mesh_picture(mesh: Mesh) -> Markup:
    """The last dimension runs across, the one before it down, and any others make further grids."""
    if len(mesh.ranks) > _MAX_RANKS_DRAWN:
        return join()
    across = mesh.shape[-1]
    size = math.prod(mesh.shape[-2:])
    style = f"grid-template-columns:repeat({across if len(mesh.shape) > 1 else min(across, 16)},auto)"
    chips = [tag(f"span.chip.{colour(rank)}", str(rank)) for rank in mesh.ranks]
    return join(tag("div.grid", chips[start : start + size], style=style) for start in range(0, len(chips), size))


def slices_picture(parts: Sequence[tuple[list[int], Shard]]) -> Markup:
    """Draw the tensor's cut dimensions to scale, the first down and the second across."""
    held = [(ranks, shard) for ranks, shard in parts if shard.elements]
    if not held or any(shard.ranges is None for _, shard in held):
        return join()
    first = held[0][1]
    shape = (math.prod(first.shape),) if first.is_flat else first.shape
    cut = {d for _, shard in held for d, runs in enumerate(shard.ranges or ()) if runs != ((0, shape[d]),)}
    drawn = sorted([*sorted(cut), *(d for d in range(len(shape)) if d not in cut)][:2])
    height = _HEIGHT if len(drawn) == 2 else _HEIGHT_OF_A_VECTOR
    boxes = ((ranks, box) for ranks, shard in held for box in _boxes(shard, shape, drawn, height))
    if len(cut) > 2 or len(shown := list(itertools.islice(boxes, _MAX_BOXES + 1))) > _MAX_BOXES:
        return join()
    label = f"The slices of {name_ranks(rank for ranks, _ in held for rank in ranks)}"
    size = {"width": _WIDTH + 2, "height": height + 2, "viewBox": f"-1 -1 {_WIDTH + 2} {height + 2}"}
    outline = tag("rect.outline", width=_WIDTH, height=height)
    picture = tag(
        "svg.slices", outline, (_box(*each, first.is_partial) for each in shown), role="img", aria_label=label, **size
    )
    if len(shape) > 2:
        axes = f"dimension {drawn[0]} ↓, {drawn[1]} →"
    elif first.is_flat:
        axes = "flattened"
    else:
        axes = ""
    return tag("div.cut", picture, tag("div.muted", axes) if axes else None)


def _boxes(shard: Shard, shape: Sequence[int], drawn: Sequence[int], height: int) -> Iterator[Box]:
    spans = [[(start / shape[d], (stop - start) / shape[d]) for start, stop in (shard.ranges or ())[d]] for d in drawn]
    rows, columns = [[(0.0, 1.0)]] * (2 - len(spans)) + spans
    for (top, tall), (left, wide) in itertools.product(rows, columns):
        yield left * _WIDTH, top * height, wide * _WIDTH, tall * height


def _box(ranks: list[int], box: Box, is_partial: bool) -> Markup:
    x, y, width, height = (round(each, 1) for each in box)
    labels = (span(ranks), f"{ranks[0]},…") if height >= _LETTER_HEIGHT else ()
    label = next((each for each in labels if len(each) * _LETTER_WIDTH <= width), None)
    partial = ".partial" if is_partial else ""
    return tag(
        f"g.{colour(ranks[0])}{partial}",
        tag("rect", tag("title", name_ranks(ranks)), x=x, y=y, width=width, height=height),
        tag("text", label, x=round(x + width / 2, 1), y=round(y + height / 2 + 4, 1)) if label else None,
    )
