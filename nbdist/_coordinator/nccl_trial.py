"""Finds out whether NCCL connects ranks that share a GPU, which NVIDIA does not promise."""

from __future__ import annotations

from collections.abc import Callable

from nbdist._coordinator.members import Member
from nbdist._coordinator.pool import Pool
from nbdist._protocol import requests as rq
from nbdist._protocol.ranks import name_ranks

TRIAL_TIMEOUT_SECONDS = 60.0
_GRACE_SECONDS = 0.5
_LONGEST_CAUSE = 300
_CODE = """
total = torch.full((1,), rank + 1.0, device=device)
dist.all_reduce(total)
if total.item() != (expected := world_size * (world_size + 1) / 2):
    raise ArithmeticError(f"the sum was {total.item():g}, not {expected:g}")
"""


async def try_all_reduce(pool: Pool, check: Callable[[], None]) -> str:
    """What went wrong, or an empty text. The ranks may be left stuck in NCCL, so they must be replaced."""
    members = pool.members
    seconds = min(TRIAL_TIMEOUT_SECONDS, pool.options.start_timeout)
    pool.tell(members, rq.RunCell(1, rq.Code(_CODE, "the test of NCCL"), 0))

    def all_ended() -> bool:
        return all(member.ended or member.death for member in members)

    in_time = await pool.wait(lambda: all_ended() or any(map(_failure, members)), seconds, check)
    await pool.wait(all_ended, _GRACE_SECONDS, check)  # a crash can be reported after the errors that it causes
    if failed := sorted(filter(_failure, members), key=lambda member: member.death is None):
        return _failure(failed[0])
    late = [member.rank for member in members if not member.ended]
    return "" if in_time or not late else f"{name_ranks(late)} did not finish it within {seconds:g} s"


def _failure(member: Member) -> str:
    if death := member.death:
        last_line = "".join(death.last_words.strip().splitlines()[-1:])[:_LONGEST_CAUSE]
        after = f" after printing {last_line!r}" if last_line else ""
        return f"rank {member.rank} {death.how}{after}"
    if failure := member.ended and member.ended.failure:
        return f"rank {member.rank} raised {failure.type}: {gist(failure.message)}"
    return ""


def gist(message: str) -> str:
    """Pick the telling line. torch's message begins with a place in its source, and may end with NCCL's own."""
    general, _, specific = (part.strip() for part in message.partition("Last error:"))
    lines = general.splitlines() or [""]
    best = specific.partition("\n")[0] or next((line for line in lines if line.startswith("nccl")), lines[0])
    return best[:_LONGEST_CAUSE].rstrip(". ")
