"""Sets of ranks, as people write and read them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_PART = re.compile(r"(\d{1,6})(?:-(\d{1,6}))?")


def parse_numbers(text: str) -> list[int]:
    """Read `0,2-3`, `[0, 1]` or `0 1`, in the order written."""
    bare = re.sub(r"\s*-\s*", "-", text.strip().removeprefix("[").removesuffix("]"))
    numbers: list[int] = []
    for part in bare.replace(",", " ").split() or [""]:
        match = _PART.fullmatch(part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ValueError(f"cannot read {text.strip()!r}: write numbers or rising ranges, such as 0,2-3")
        numbers += range(int(match[1]), int(match[2] or match[1]) + 1)
    return numbers


def span(ranks: Iterable[int]) -> str:
    """`0-2,5`"""
    runs: list[list[int]] = []
    for rank in sorted(set(ranks)):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def name_ranks(ranks: Iterable[int], singular: str = "", plural: str = "") -> str:
    """`rank 3 waits` or `ranks 0-2 wait`, short enough for a sentence however many there are."""
    chosen = set(ranks)
    if len(chosen) == 1:
        return f"rank {span(chosen)} {singular}".rstrip()
    runs = span(chosen).split(",")
    listed = ", ".join(runs) if len(runs) <= 8 else f"{', '.join(runs[:6])}, … ({len(chosen)} in all)"
    return f"ranks {listed} {plural}".rstrip()


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
