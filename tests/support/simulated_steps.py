"""Ranks that train on paper. Their marks and operations go through the real slicing and tally."""

from nbdist._diagnosis.profile.slicing import Sample, Slicer
from nbdist._diagnosis.profile.tally import Entry, Tally
from nbdist._protocol import facts
from nbdist._protocol.phases import Phase
from nbdist._protocol.profiles import Activity, CallSite, Operation, Place, Unit

USUAL = {Phase.DATA: 0.001, Phase.FORWARD: 0.02, Phase.BACKWARD: 0.04, Phase.OPTIMIZER: 0.002}
LOGGING = Place(("log",), "In[1], line 9", "upload()")
_START = 1_800_000_000.0


def data_parallel(size, steps, extra=lambda rank, step: {}, transfer=0.001, buckets=1, offsets=None, apart=None):
    """Return the recordings, and the true mean of a step after the first.

    `extra` gives the seconds that a rank adds to each phase of a step. `offsets` is how far each rank's clock is ahead.
    """
    site = CallSite("all_reduce", facts.DDP_GRADIENTS, "In[1], line 5", 1 << 20, size, (), True)
    tallies = [Tally(rank, size, Unit.OPTIMIZER_STEP) for rank in range(size)]
    slicer = Slicer()
    clocks = [_START] * size
    ends = []
    for step in range(1, steps + 1):
        plans = [_plan(clocks[rank], extra(rank, step)) for rank in range(size)]
        ended = max(plan[1][Phase.BACKWARD][1] for plan in plans) + transfer
        for rank, (seconds, spans) in enumerate(plans):
            offset = offsets[rank] if offsets else 0.0
            clocks[rank] = ended + seconds[Phase.OPTIMIZER]
            marks = [
                (spans[phase][0], Activity(phase)) for phase in (Phase.OTHER, Phase.DATA, Phase.FORWARD, Phase.BACKWARD)
            ]
            marks += [(ended, Activity(Phase.OPTIMIZER)), (clocks[rank], Activity(Phase.OTHER))]
            began, posted = (moment + offset for moment in spans[Phase.BACKWARD])
            operations = [
                Operation(site, "world", step * buckets + early, began, None, ended + offset)
                for early in range(buckets - 1)
            ]
            operations.append(Operation(site, "world", (step + 1) * buckets - 1, posted, posted, ended + offset))
            sliced = slicer.slice(
                step,
                [(moment + offset, activity) for moment, activity in marks],
                operations,
                [tuple(moment + offset for moment in spans[Phase.GC])] if seconds[Phase.GC] else [],
                [Sample(spans[Phase.OTHER][0] + offset, LOGGING)] if seconds[Phase.OTHER] else [],
            )
            tallies[rank].add(Entry(*sliced, apart(rank, step) if apart else ""))
        ends.append(ended)
    return [tally.recording() for tally in tallies], (ends[-1] - ends[0]) / max(1, steps - 1)


def _plan(now, extra):
    seconds = {phase: USUAL.get(phase, 0.0) + extra.get(phase, 0.0) for phase in Phase}
    spans = {}
    for phase in (Phase.OTHER, Phase.DATA, Phase.FORWARD, Phase.GC, Phase.BACKWARD):
        spans[phase] = now, now + seconds[phase]
        now += seconds[phase]
    return seconds, spans


def pipeline(stages, parts, steps=10):
    """GPipe, where a micro-batch takes stage `n` `stages[n]` seconds each way. Returns the same as `data_parallel`."""
    size = len(stages)
    tallies = [Tally(rank, size, Unit.OPTIMIZER_STEP) for rank in range(size)]
    clocks = [_START] * size
    ends = []
    for step in range(1, steps + 1):
        marks = [[(clock, Activity(Phase.OTHER))] for clock in clocks]
        operations = [[] for _ in stages]
        for phase, order in ((Phase.FORWARD, range(size)), (Phase.BACKWARD, range(size)[::-1])):
            for part in range(parts):
                for before, rank in zip([None, *order], order, strict=False):
                    if before is not None:
                        sent = clocks[before]
                        key = f"{before}>{rank}", step * parts + part
                        received = max(clocks[rank], sent) + 1e-5
                        operations[before].append(Operation(_message("send"), *key, sent, None, sent))
                        operations[rank].append(Operation(_message("recv"), *key, clocks[rank], clocks[rank], received))
                        clocks[rank] = received
                    marks[rank].append((clocks[rank], Activity(phase)))
                    clocks[rank] += stages[rank]
                    marks[rank].append((clocks[rank], Activity(Phase.OTHER)))
        for rank, tally in enumerate(tallies):
            tally.add(Entry(*Slicer().slice(step, marks[rank], operations[rank])))
        ends.append(clocks[0])
    return [tally.recording() for tally in tallies], (ends[-1] - ends[0]) / (steps - 1)


def _message(name):
    return CallSite(name, facts.PIPELINE, "In[1], line 7", 1024, 2, (), name == "recv")
