"""The table of where memory goes, as the cells that its text and its HTML share."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from nbdist._protocol.facts import Memory
from nbdist._protocol.message import message
from nbdist._protocol.ranks import name_ranks

PARTS = ("parameters", "gradients", "optimizer", "activations", "the rest")
HEAD = ("", "device", *PARTS, "total", "peak")
MAX_LINES = 16


@message
class MemoryLine:
    """Ranks whose figures read alike, with the entry of the one whose peak is highest."""

    ranks: list[int]
    memory: Memory

    @property
    def cells(self) -> tuple[str, ...]:
        return name_ranks(self.ranks), *_figures(self.memory)


def byte_size(count: int) -> str:
    value = float(count)
    for unit in ("B", "KiB", "MiB", "GiB"):
        if value < 999.5:
            return f"{value:.3g} {unit}"
        value /= 1024
    return f"{value:.3g} TiB"


def lines_of(memory: Sequence[Memory]) -> tuple[list[MemoryLine], list[str]]:
    """Return the table's lines and the notes under it. Of too many lines, it keeps the fullest and the emptiest."""
    alike = collections.defaultdict(list)
    for each in memory:
        alike[_figures(each)[:-1]].append(each)
    lines = [
        MemoryLine([each.rank for each in same], max(same, key=lambda each: each.peak or 0)) for same in alike.values()
    ]
    lines.sort(key=lambda line: (line.memory.device == "cpu", -line.memory.total))
    notes = _notes(memory)
    if hidden := lines[MAX_LINES - 1 : -1]:
        notes.append(f"Left out, with totals in between: {name_ranks(rank for line in hidden for rank in line.ranks)}.")
        del lines[MAX_LINES - 1 : -1]
    return sorted(lines, key=lambda line: (line.memory.device == "cpu", line.ranks)), notes


def memory_cells(memory: Sequence[Memory]) -> list[Sequence[str]]:
    return [HEAD, *(line.cells for line in lines_of(memory)[0])]


def _figures(memory: Memory) -> tuple[str, ...]:
    peak = "–" if memory.peak is None else byte_size(memory.peak)
    if memory.device == "cpu":
        peak += " (process)"
    elif memory.capacity:
        peak += f" of {byte_size(memory.capacity)}"
    return memory.device, *map(byte_size, (*memory.parts, memory.total)), peak


def _notes(memory: Sequence[Memory]) -> list[str]:
    notes = []
    if counted := [each.reserved for each in memory if each.reserved is not None]:
        notes.append(
            "On a GPU, the rest is all else that torch has allocated, such as buffers, DDP's buckets, "
            "and the activations of a pass that is under way. "
            f"With its cache, torch has reserved up to {byte_size(max(counted))} on a rank."
        )
    if waiting := [each.rank for each in memory if each.peak is None]:
        notes.append(f"On {name_ranks(waiting)}, torch's own count was not read, since that could wait for the GPU.")
    if any(each.device == "cpu" for each in memory):
        notes.append("On the CPU, the rest is the other tensors that variables lead to.")
    return notes
