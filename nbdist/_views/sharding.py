"""The view of `%dist_show NAME`: the mesh, and which rank holds which slice."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from markupsafe import Markup

from nbdist._protocol.ranks import name_ranks, sentence, span
from nbdist._protocol.report_text import columns_text
from nbdist._protocol.sharding import Mesh, Ranges, Shard, Sharding, reasons_for
from nbdist._views.markup import join, panel, prose, styles, tag
from nbdist._views.parts import View, header, plural
from nbdist._views.sharding_folds import Split, Whole, describe, fold, fold_names
from nbdist._views.sharding_pictures import colour, mesh_picture, slices_picture

_MAX_SPLITS = 16
_MAX_WHOLES = 64
_LINES_OF_ALL_WHOLES = 64
_MAX_NAMES = 8
_MAX_PARTS = 8
_MAX_RUNS = 3
_MAX_MESHES = 4
_MAX_MESHES_OF_A_KIND = 8

_T = TypeVar("_T")


class _Block(NamedTuple):
    text: str
    html: Markup


def sharding_view(sharding: Sharding) -> View:
    splits, wholes = fold(sharding.tensors)
    summary = _summary(sharding, splits)
    warnings = reasons_for(sharding.absent)
    largest = sorted(splits, key=lambda split: -math.prod(split.first.shape) * len(split.names))[:_MAX_SPLITS]
    kept = set(map(id, largest))
    shown = wholes[:_MAX_WHOLES]
    lines = max(2, _LINES_OF_ALL_WHOLES // max(1, len(wholes)))
    blocks = [
        *_meshes(sharding),
        *(_split(split) for split in splits if id(split) in kept),
        *(_whole(whole, lines) for whole in shown),
    ]
    hidden = {name for split in splits if id(split) not in kept for name in split.names}
    hidden |= {name for whole in wholes[_MAX_WHOLES:] for names in whole.names.values() for name in names}
    notes = [
        remark if len(ranks) == len(sharding.kinds) else f"{sentence(name_ranks(ranks))}: {remark}"
        for remark, ranks in sharding.remarks.items()
    ]
    if count := len(hidden) + sharding.omitted:
        notes.append(f"Left out: {plural(count, 'tensor')}. Name a part of `{sharding.expression}` to see them.")
    html = panel(
        styles("sharding.css"),
        header("Sharding", summary),
        (tag("p", prose(warning)) for warning in warnings),
        (block.html for block in blocks),
        (tag("p.muted", prose(note)) for note in notes),
        tone="warning" if warnings else "plain",
    )
    return View("\n\n".join([summary, *warnings, *(block.text for block in blocks), *notes]), html)


def _summary(sharding: Sharding, splits: Sequence[Split]) -> str:
    kinds = list(dict.fromkeys(sharding.kinds.values()))
    others = ", …" if len(kinds) > 3 else ""
    subject = f"{sharding.expression} ({', '.join(kinds[:3])}{others})"
    if not sharding.tensors:
        return f"{subject} holds no tensor."
    held = dict.fromkeys(sharding.kinds, 0)
    for shards in sharding.tensors.values():
        for rank, shard in shards.items():
            held[rank] += shard.elements
    least = min(held.values())
    most = max(held.values())
    amount = plural(most, "element") if least == most else f"{least:,} to {most:,} elements"
    share = f"{name_ranks(held, 'holds', 'each hold')} {amount}"
    if sharding.omitted:
        return f"{subject} has more than {plural(len(sharding.tensors), 'tensor')}."
    shapes = [{shard.shape for shard in shards.values()} for shards in sharding.tensors.values()]
    # Without a mesh that spans the ranks, tensors of one name may be different ones, as in a pipeline's stages.
    spans_all = any((mesh := split.first.mesh) and len(mesh.ranks) >= len(held) for split in splits)
    if spans_all and all(len(each) == 1 for each in shapes):
        share += f" of {sum(math.prod(shape) for (shape,) in shapes):,}"
    return f"{subject}: {share}."


def _meshes(sharding: Sharding) -> list[_Block]:
    """Meshes of one shape share a block, as each rank's own slice of a larger mesh does."""
    distinct = {id(shard.mesh): shard.mesh for shards in sharding.tensors.values() for shard in shards.values()}
    alike: dict[str, list[Mesh]] = collections.defaultdict(list)
    for mesh in dict.fromkeys(filter(None, distinct.values())):
        named = " × ".join(f"{name} {size}" for name, size in zip(mesh.names, mesh.shape, strict=False))
        alike[named or f"shape {list(mesh.shape)}"].append(mesh)
    blocks = []
    for sizes, meshes in list(alike.items())[:_MAX_MESHES]:
        shown = meshes[:_MAX_MESHES_OF_A_KIND]
        title = "Mesh" if len(meshes) == 1 else f"{len(meshes)} meshes"
        more = " and more" if len(meshes) > len(shown) else ""
        caption = tag("div", tag("b", title), " of ", tag("code", sizes))
        html = tag("div.section", caption, tag("div.meshes", map(mesh_picture, shown), more))
        blocks.append(_Block(f"{title} of {sizes}: {'; '.join(map(_mesh_text, shown))}{more}", html))
    return blocks


def _mesh_text(mesh: Mesh) -> str:
    width = mesh.shape[-1]
    rows = [mesh.ranks[start : start + width] for start in range(0, len(mesh.ranks), width)]
    texts = [span(row) if list(row) == sorted(row) else ",".join(map(str, row)) for row in rows]
    return f"ranks {' | '.join(_abridged(texts, _MAX_PARTS, '…'))}"


def _split(split: Split) -> _Block:
    parts = split.parts
    first = split.first
    names = _names(split.names)
    facts = [describe(first), first.placement]
    notes = ["Each rank holds a term of a reduction that is still to come."] if first.is_partial else []
    if any(shard.ranges is None for _, shard in parts):
        notes.append("Where each part lies in the whole is not known.")
    lines = [(colour(ranks[0]) if shard.elements else "", (name_ranks(ranks), *_part(shard))) for ranks, shard in parts]
    cells = _abridged(lines, _MAX_PARTS, ("", ("…", "", "")))
    rows = (
        join(
            tag("span", tag(f"i.swatch.{hue}"), who),
            tag("code", indices),
            tag("code.muted", shape),
        )
        for hue, (who, indices, shape) in cells
    )
    details = tag(
        "div.details",
        tag("code.names", names),
        tag("div.facts", (tag("code", fact) for fact in facts)),
        tag("div.parts.scroll", rows),
        (tag("div.muted", note) for note in notes),
    )
    text = [names, f"  {'   '.join(facts)}", columns_text([line for _, line in cells]), *(f"  {n}" for n in notes)]
    return _Block("\n".join(text), tag("div.split", slices_picture(parts), details))


def _part(shard: Shard) -> tuple[str, str]:
    """Return the indices as they would be written in Python, and the local shape."""
    local = f"local {list(shard.local_shape)}"
    if not shard.elements:
        return "nothing", ""
    if shard.ranges is None:
        return "", local
    if shard.is_flat:
        return f"flatten()[{_indices(shard.ranges[0], math.prod(shard.shape))}]", local
    return f"[{', '.join(map(_indices, shard.ranges, shard.shape)) or '...'}]", local


def _indices(runs: Ranges, length: int) -> str:
    texts = [f"{start}:{stop}" for start, stop in runs]
    return ":" if runs == ((0, length),) else " and ".join(_abridged(texts, _MAX_RUNS, "…"))


def _whole(whole: Whole, most_lines: int) -> _Block:
    each_of = "each of " if len(whole.ranks) > 1 else ""
    title = f"Whole on {each_of}{name_ranks(whole.ranks)}"
    cells = [(_names(names), kind) for kind, names in whole.names.items()]
    if len(cells) > most_lines:
        count = sum(map(len, list(whole.names.values())[most_lines - 1 :]))
        cells[most_lines - 1 :] = [(f"and {count:,} more", "")]
    swatch = tag(f"i.swatch.{colour(whole.ranks[0])}") if len(whole.ranks) == 1 else None
    caption = tag("div", swatch, tag("b", title), (": ", tag("code", whole.placement)) if whole.placement else None)
    rows = tag("div.listing", (join(tag("code", names), tag("code.muted", kind)) for names, kind in cells))
    heading = f"{title}: {whole.placement}" if whole.placement else title
    text = columns_text([(kind, names) for names, kind in cells])
    return _Block(f"{heading}\n{text}", tag("div.whole", caption, rows))


def _names(names: Sequence[str]) -> str:
    folded = fold_names(names)
    more = f", … ({len(names):,} tensors in all)" if len(folded) > _MAX_NAMES else ""
    return ", ".join(folded[:_MAX_NAMES]) + more


def _abridged(items: list[_T], most: int, gap: _T) -> list[_T]:
    """Keep the first items and the last two, where short and empty shards are."""
    return items if len(items) <= most else [*items[: max(1, most - 3)], gap, *items[-min(2, most - 2) :]]
