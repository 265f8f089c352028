"""The view of `%dist_show` without a name: where each rank's memory goes, and its variables."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from markupsafe import Markup

from nbdist._protocol.facts import Memory
from nbdist._protocol.memory import Inventory, VariableSummary
from nbdist._protocol.memory_text import HEAD, PARTS, MemoryLine, byte_size, lines_of, memory_cells
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.report_text import columns_text
from nbdist._protocol.sharding import reasons_for
from nbdist._views.markup import join, panel, prose, styles, table, tag
from nbdist._views.parts import View, header, section

_MAX_VARIABLES = 40
_MAX_VARIANTS = 3
_MIN_BYTES_IN_GRAPHS = 1 << 20
_VARIABLE_HEAD = ("variable", "on", "type", "value", "tensors")


def inventory_view(inventory: Inventory) -> View:
    summary = _summary(inventory.memory)
    warnings = reasons_for(inventory.absent)
    if inventory.partly_searched:
        warnings.append(
            f"On {name_ranks(inventory.partly_searched)} the variables lead to too many objects to search them all, "
            "so some tensors may be missing from these figures."
        )
    warnings += _kept_graphs(inventory)
    cells, note = _variable_cells(inventory)
    elements = ("code.names", "span", "span", "code", "span")
    rows = (tag("tr", (tag("td", tag(*each)) for each in zip(elements, line, strict=True))) for line in cells)
    html = panel(
        header("Memory", summary),
        (tag("p", prose(warning)) for warning in warnings),
        memory_html(inventory.memory),
        section("Variables", table(_VARIABLE_HEAD, rows, "table.variables") if cells else None, tag("p.muted", note)),
        tone="warning" if warnings else "plain",
    )
    memory = columns_text(memory_cells(inventory.memory)), " ".join(lines_of(inventory.memory)[1])
    text = [summary, *warnings, *memory, columns_text([_VARIABLE_HEAD, *cells]) if cells else "", note]
    return View("\n\n".join(filter(None, text)), html)


def memory_html(memory: Sequence[Memory]) -> Markup:
    """Render the memory bars with their own stylesheet, which reports do not otherwise include."""
    lines, notes = lines_of(memory)
    scale = max(max(line.memory.total, _peak(line.memory)) for line in lines) or 1
    return join(
        styles("sharding.css"),
        tag("div.uses", (_use(line, scale) for line in lines)),
        tag("p.muted", " ".join(notes)),
    )


def _use(line: MemoryLine, scale: int) -> Markup:
    memory = line.memory
    (ranks, device, *figures) = line.cells
    parts = (
        tag(f"i.part-{n}", style=f"width:{100 * part / scale:.2f}%") for n, part in enumerate(memory.parts) if part
    )
    peak = tag("i.peak", style=f"left:{100 * _peak(memory) / scale:.2f}%") if _peak(memory) else None
    legend = (
        tag("span", tag(f"i.swatch.part-{n}") if n < len(PARTS) else None, f"{title} ", tag("b", figure))
        for n, (title, figure) in enumerate(zip(HEAD[2:], figures, strict=True))
    )
    bar = tag("div.bar", parts, peak, aria_hidden="true")
    return tag("div.use", tag("div", tag("b", ranks), " ", tag("span.muted", device)), bar, tag("div.figures", legend))


def _peak(memory: Memory) -> int:
    """The peak of a process would dwarf its tensors, so it is not drawn."""
    return 0 if memory.device == "cpu" else memory.peak or 0


def _summary(memory: Sequence[Memory]) -> str:
    on_gpus = [each for each in memory if each.device != "cpu"]
    entries, where = (on_gpus, " on the GPU") if on_gpus else (memory, "")
    most = byte_size(max(each.total for each in entries))
    fullest = {each.rank for each in entries if byte_size(each.total) == most}
    if fullest == {each.rank for each in entries}:
        return sentence(f"{name_ranks(fullest, 'holds', 'each hold')} {most} of tensors{where}.")
    return sentence(f"{name_ranks(fullest, 'holds', 'hold')} the most: {most} of tensors{where}.")


def _kept_graphs(inventory: Inventory) -> list[str]:
    """Name the variable whose autograd graphs hold the most, if that is much, and far more than its own values."""
    variables = [variable for of_one_rank in inventory.variables.values() for variable in of_one_rank]
    holders = [each for each in variables if each.in_graphs >= max(_MIN_BYTES_IN_GRAPHS, each.bytes / 2)]
    if not holders:
        return []
    most = max(holders, key=lambda each: each.in_graphs)
    return [
        f"`{most.name}` keeps {byte_size(most.in_graphs)} of activations alive through autograd's graph. "
        "Unless a backward pass still needs them, keep `.detach()` or `.item()` of such values."
    ]


def _variable_cells(inventory: Inventory) -> tuple[list[tuple[str, ...]], str]:
    by_name: dict[str, dict[int, VariableSummary]] = collections.defaultdict(dict)
    for rank, variables in inventory.variables.items():
        for variable in variables:
            by_name[variable.name][rank] = variable
    names = sorted(by_name, key=lambda name: (-max(each.bytes for each in by_name[name].values()), name))
    cells = [line for name in names[:_MAX_VARIABLES] for line in _lines(name, by_name[name])]
    hidden = len(names[_MAX_VARIABLES:]) + inventory.omitted
    more = f" {hidden:,} smaller ones are left out." if hidden else ""
    note = "A tensor counts for each variable that leads to it, but once in the totals. A shard includes its padding."
    return cells, note + more if cells else "There are none yet."


def _lines(name: str, by_rank: dict[int, VariableSummary]) -> list[tuple[str, ...]]:
    alike = collections.defaultdict(list)
    for rank, variable in sorted(by_rank.items(), key=lambda entry: -entry[1].bytes):
        alike[variable.kind, variable.description, byte_size(variable.bytes) if variable.bytes else ""].append(rank)
    lines = [(name_ranks(ranks), *facts) for facts, ranks in alike.items()]
    if len(lines) > _MAX_VARIANTS + 1:
        rest = [rank for ranks in list(alike.values())[_MAX_VARIANTS:] for rank in ranks]
        lines[_MAX_VARIANTS:] = [(name_ranks(rest), "", "others", "")]
    return [("" if index else name, *line) for index, line in enumerate(lines)]
