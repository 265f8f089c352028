"""Advice on exceptions and deaths."""

from __future__ import annotations

import re
from collections.abc import Sequence

from nbdist._diagnosis.advice import ddp
from nbdist._diagnosis.advice.evidence import clues_of
from nbdist._diagnosis.judge import OVERSIZED_MESSAGE, Finding
from nbdist._diagnosis.wait_graph import RankView
from nbdist._protocol.ranks import name_ranks, sentence
from nbdist._protocol.state import State

_MESSAGES = (
    (
        r"Connection (closed|reset) by peer|pair closure",
        '"Connection closed by peer" is seldom the network: another rank failed, timed out, or destroyed its group.',
    ),
    (
        r"Resource temporarily unavailable",
        '"Resource temporarily unavailable" means that a limit was reached: a store or socket timed out, too many '
        "peers connected at once, or no more processes may start (`ulimit -u`).",
    ),
    (
        r"[Aa]ddress already in use|EADDRINUSE",
        '"Address already in use": every rank runs this cell, so they all tried to open the same port. Open it on one '
        "rank, or on port 0. The process group needs no port: the pool has its own.",
    ),
    (r"Too many open files", "The rank has run out of file descriptors: close some, or raise `ulimit -n` and restart."),
    (r"No space left on device", "A disk, or /dev/shm, is full. %dist_doctor shows how much room there is."),
    (r"CUDA out of memory", "The failing frames' variables were dropped, so that their tensors are freed."),
    (
        re.escape(OVERSIZED_MESSAGE),
        "gloo aborts a rank that is sent more data than it expects: a peer passed a larger tensor.",
    ),
)
_SPOILED_CONTEXT = re.compile(r"device-side assert|illegal memory access|unspecified launch failure|misaligned address")


def failures(finding: Finding, views: Sequence[RankView]) -> list[str]:
    texts = {rank: view.failure.message for rank in finding.blame if (view := views[rank]).failure}
    deaths = {view.rank: view.death for view in views if view.death}
    everything = "\n".join({*texts.values(), *(death.last_words for death in deaths.values())})
    blamed = [views[rank] for rank in texts]
    advice = [*ddp.errors(blamed), *_unread_file(finding, views)]
    advice += [text for pattern, text in _MESSAGES if re.search(pattern, everything)]
    if spoiled := [rank for rank, text in texts.items() if _SPOILED_CONTEXT.search(text)]:
        advice.append(
            f"This error spoils the CUDA context: the GPU state of {name_ranks(spoiled)} is lost. "
            f"Replace with %dist_restart {','.join(map(str, spoiled))}. "
            "--env CUDA_LAUNCH_BLOCKING=1 finds the true line."
        )
    if any(death.out_of_memory for death in deaths.values()):
        advice.append(
            "The system ran out of memory, and its out-of-memory killer sent the SIGKILL. "
            "Use less memory, or fewer ranks."
        )
    elif any("SIGKILL" in death.how for death in deaths.values()):
        advice.append("Another process, or the system, sent the SIGKILL.")
    return advice


def _unread_file(finding: Finding, views: Sequence[RankView]) -> list[str]:
    files = {rank: file for rank in finding.blame if (file := clues_of(views[rank]).file)}
    others = [
        view for view in views if view.rank not in finding.blame and view.status in (State.RUNNING, State.FINISHED)
    ]
    if not (files and others):
        return []
    file = max(files.values(), key=lambda file: file.written_after is not None)
    readers = name_ranks([rank for rank, each in files.items() if each.path == file.path])
    fix = "call dist.barrier() on every rank, after the write and before the read."
    if file.written_after is not None:
        state = "did not exist yet" if file.was_missing else "was still being written"
        when = f"{file.written_after:.1f} s" if file.written_after >= 0.1 else "a moment"
        went_on = name_ranks([view.rank for view in others])
        return [
            f"`{file.path}` {state} when {readers} tried to read it. It was written {when} later, while {went_on} "
            f"went on. To wait for the writer, {fix}"
        ]
    busy = [view.rank for view in others if view.status == State.RUNNING and view.rank not in finding.waits]
    if file.was_missing and busy:
        return [f"{sentence(name_ranks(busy, 'was', 'were'))} still at work. If `{file.path}` is written there, {fix}"]
    return []
