"""The bottlenecks in communication: transfers that no computing hides."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Sequence

from nbdist._diagnosis.profile.replay import Replay, Wait
from nbdist._diagnosis.profile.steps import CommonSteps
from nbdist._protocol import facts
from nbdist._protocol.durations import duration
from nbdist._protocol.memory_text import byte_size
from nbdist._protocol.profile_report import Bottleneck
from nbdist._protocol.profiles import CallSite

_MAX_SOURCES = 3
_MIN_SHARE_OF_A_STEP = 0.05
_MIN_CALLS_TO_FUSE = 4
_MAX_BYTES_TO_FUSE = 1 << 20
_MAX_SECONDS_BETWEEN_CALLS = 0.0003
_LARGER_BATCHES = "Give each step more to compute, with larger batches or gradient accumulation."
_FIXES = {
    facts.DDP_GRADIENTS: f"{_LARGER_BATCHES} Or send less, with DDP's `bf16_compress_hook`.",
    facts.DDP_BUFFERS: "If each rank may keep its own buffers, pass `broadcast_buffers=False` to DDP.",
    facts.FSDP: f"{_LARGER_BATCHES} Or shard larger units, or keep them whole with `reshard_after_forward=False`.",
    facts.DTENSOR: f"{_LARGER_BATCHES} Or keep tensor parallelism within a host.",
    facts.PIPELINE: "Use fewer and larger micro-batches, or cut the stages where the activations are small.",
}
_OWN_FIX = "Do it less often, or compute something else between posting it with `async_op=True` and its `wait()`."


def exposed_transfers(steps: CommonSteps) -> Iterator[Bottleneck]:
    """Yield a finding for each library or line that makes much of the transfers. If none does, one for all."""
    replay = steps.replay
    if replay is None:
        return
    by_source: dict[tuple[str, str], list[Wait]] = collections.defaultdict(list)
    for wait in replay.waits:
        site = wait.operation.site
        if wait.is_matched:
            by_source[(site.via, "") if site.via in _FIXES else (site.name, site.place)].append(wait)
    sources = sorted(by_source.values(), key=lambda waits: -_seconds(steps, waits))
    large = [waits for waits in sources if _seconds(steps, waits) > _MIN_SHARE_OF_A_STEP * steps.step_seconds]
    for waits in large[:_MAX_SOURCES]:
        yield (
            _repeated_reductions(steps, replay, waits)
            or _small_calls(steps, replay, waits)
            or _unhidden(steps, replay, waits)
        )
    if sources and not large:
        yield _unhidden(steps, replay, [wait for waits in sources for wait in waits])


def _repeated_reductions(steps: CommonSteps, replay: Replay, waits: Sequence[Wait]) -> Bottleneck | None:
    """Find gradients that are reduced in several backward passes of one step, where the last would do."""
    reductions = [wait for wait in waits if _reduces_gradients(wait.operation.site)]
    passes: dict[tuple[int, int, int], set[int]] = collections.defaultdict(set)
    for wait in reductions:
        passes[wait.rank, wait.step, wait.operation.site.bytes].add(wait.operation.backward_passes)
    needless = {
        wait
        for wait in reductions
        if wait.operation.backward_passes < max(passes[wait.rank, wait.step, wait.operation.site.bytes])
    }
    if 4 * len(needless) < len(reductions) or not needless:
        return None
    site = _main_site(reductions)
    fix = "under `model.no_sync()`"
    if site.via == facts.FSDP:
        fix = "after `model.set_requires_gradient_sync(False)`, or under FSDP1's `no_sync()`, if the memory allows"
    text = (
        f"The gradients are reduced in {max(map(len, passes.values()))} backward passes of each step, at {site.place}, "
        f"which takes {duration(_seconds(steps, reductions))}. Run all micro-batches but the last {fix}."
    )
    seconds = replay.step_seconds(is_skipped=needless.__contains__)
    return _finding(steps, waits, text, seconds, "reducing the gradients once a step")


def _small_calls(steps: CommonSteps, replay: Replay, waits: Sequence[Wait]) -> Bottleneck | None:
    """Find many small collectives in each step, of DDP or of one line, where one might do."""
    site = _main_site(waits)
    calls = _calls(steps, waits)
    is_small = sum(wait.operation.site.bytes for wait in waits) < _MAX_BYTES_TO_FUSE * len(waits)
    can_be_joined = site.via == facts.DDP_GRADIENTS or not (site.via in _FIXES or site.is_message)
    if not (can_be_joined and is_small) or calls < _MIN_CALLS_TO_FUSE:
        return None
    last = {(wait.rank, wait.step): wait for wait in waits}
    needless = set(waits).difference(last.values())
    fix = "join the tensors into one bucket and make one call, unless each needs the result of the one before"
    if site.via == facts.DDP_GRADIENTS:
        fix = "raise DDP's `bucket_cap_mb`"
    text = f"{_describe(steps, waits)} Each call has a fixed cost, so {fix}."
    # The last call's own transfer may have been queued behind all the others.
    seconds = replay.step_seconds(without_transfer=set(last.values()), is_skipped=needless.__contains__)
    seconds += _seconds(steps, waits) / calls - _seconds_between(steps, waits)
    return _finding(steps, waits, text, seconds, f"making one {site.name} of {calls:.0f}")


def _unhidden(steps: CommonSteps, replay: Replay, waits: Sequence[Wait]) -> Bottleneck:
    text = f"{_describe(steps, waits)} {_FIXES.get(_main_site(waits).via, _OWN_FIX)}"
    return _finding(steps, waits, text, replay.step_seconds(without_transfer=set(waits)), "hiding these transfers")


def _finding(steps: CommonSteps, waits: Sequence[Wait], text: str, seconds: float, remedy: str) -> Bottleneck:
    ranks = sorted({wait.rank for wait in waits})
    if steps.replay and len(ranks) == len(steps.replay.ranks):  # these may stand for many more
        ranks = steps.ranks
    return Bottleneck("communication", ranks, text, steps.speedup(steps.replayed_seconds - seconds), remedy)


def _describe(steps: CommonSteps, waits: Sequence[Wait]) -> str:
    site = _main_site(waits)
    calls = _calls(steps, waits)
    size = byte_size(sum(wait.operation.site.bytes for wait in waits) // len(waits))
    count = f"{calls:.0f} calls a step, of {size} on average" if calls >= 1.5 else f"{size} a call"
    return (
        f"Transfers that no computing hides take {duration(_seconds(steps, waits))} a step ({count}), "
        f"mostly in {facts.with_context(site.name, site.via)} at {site.place}."
    )


def _reduces_gradients(site: CallSite) -> bool:
    return site.via == facts.DDP_GRADIENTS or (site.via == facts.FSDP and "reduce" in site.name)


def _main_site(waits: Sequence[Wait]) -> CallSite:
    seconds: dict[CallSite, float] = collections.defaultdict(float)
    for wait in waits:
        seconds[wait.operation.site] += wait.transfer
    return max(seconds, key=seconds.__getitem__)


def _seconds_between(steps: CommonSteps, waits: Sequence[Wait]) -> float:
    """Return the mean time in a step between calls that follow each other at once, which is Python's cost of them."""
    gaps = [
        later.operation.posted - earlier.operation.ended
        for earlier, later in itertools.pairwise(waits)
        if (earlier.rank, earlier.step) == (later.rank, later.step)
    ]
    short = sum(gap for gap in gaps if 0 < gap < _MAX_SECONDS_BETWEEN_CALLS)
    return short / len({wait.rank for wait in waits}) / len(steps.latest)


def _calls(steps: CommonSteps, waits: Sequence[Wait]) -> float:
    """Return how many of the waits a rank that has any makes in a step."""
    return len(waits) / len({wait.rank for wait in waits}) / len(steps.latest)


def _seconds(steps: CommonSteps, waits: Sequence[Wait]) -> float:
    """Return the mean transfer in a step of the ranks that have these waits."""
    if not waits:
        return 0.0
    return sum(wait.transfer for wait in waits) / len({wait.rank for wait in waits}) / len(steps.latest)
