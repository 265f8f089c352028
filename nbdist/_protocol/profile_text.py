"""The words and the table cells that the text and the HTML of a profile share."""

from __future__ import annotations

from nbdist._protocol.profile_report import Bottleneck, Profile, RankTimes
from nbdist._protocol.ranks import name_ranks, sentence


def times_as_fast(speedup: float) -> str:
    return f"{speedup:.2f} times as fast" if speedup < 1.5 else f"{speedup:.1f} times as fast"


def gain_text(bottleneck: Bottleneck) -> str:
    return sentence(f"{bottleneck.remedy} would make it {times_as_fast(bottleneck.speedup)}.")


def share_cells(times: RankTimes) -> list[str]:
    total = sum(times.seconds) or 1.0
    return [f"{seconds / total:.0%}" for seconds in times.seconds]


def phase_cells(profile: Profile) -> list[list[str]]:
    rows = [[name_ranks(times.ranks), *share_cells(times)] for times in profile.by_rank]
    return [["", *profile.phases], *rows] if rows else []


def functions_text(profile: Profile) -> str:
    parts = [
        f"{function.seconds / profile.step_seconds:.0%} in {function.name} on {name_ranks(function.ranks)}"
        for function in profile.functions
    ]
    return f"Under other: {'; '.join(parts)}." if parts else ""
