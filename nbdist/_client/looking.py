"""What a client may ask of a job that was started without --keep. It may only look."""

from __future__ import annotations

from nbdist._launch.registry import KeptPool
from nbdist._protocol import clients
from nbdist._protocol import requests as rq

_LOOKS = (
    clients.GetStatus,
    clients.GetStacks,
    clients.GetTimelines,
    clients.TakeProfile,
    clients.GetTrace,
    clients.GetActivity,
    clients.ReadLog,
    clients.FindName,
)


def only_looks(request: clients.Request | None) -> bool:
    """None follows the script's output and board. A request that is not listed here counts as a change."""
    if isinstance(request, clients.AskRanks):
        return isinstance(request.request, (rq.Peek, rq.ListNames))
    return request is None or isinstance(request, _LOOKS)


def describe_refusal(job: KeptPool) -> str:
    ending = f"`scancel {job.slurm.id}`" if job.slurm else f"`kill {job.pid}` on {job.hostname}"
    return (
        f"{job.name} was started without --keep, so it can only be looked at: with %dist_stacks, %dist_peek, "
        f"%dist_profile, %dist_timeline and %dist_log. %dist_detach leaves it, and {ending} ends it"
    )
