"""`make bench`: prints the table of docs/performance.md."""

import argparse
import collections
import statistics

from speed import alone, check, guard, large_models, live, nodes, rivals, scripts, store, training, verifying

PARTS = {
    "start": rivals.start,
    "scripts": scripts.start,
    "nodes": nodes.start,
    "training": training.first_step,
    "cells": rivals.cells,
    "store": store.requests,
    "live": live.looks,
    "check": check.checks,
    "large-models": large_models.features,
    "verify": verifying.against_plain_steps,
    "faults": alone.faults,
    "attaching": alone.attaching,
    "footprint": alone.footprint,
    "scale": alone.scale,
    "late-hangs": alone.late_hangs,
}
ON_REQUEST = ("nccl",)
ALL = (*PARTS, *guard.COMPARISONS)

parser = argparse.ArgumentParser(prog="speed", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(ALL))
parser.add_argument("--rounds", type=int, help="3, or 2 for two-hosts and isends")
guard.add_arguments(parser)
arguments = parser.parse_args()
for part in arguments.parts:
    if part not in ALL:
        parser.error(f"there is no part {part!r}. Choose from {', '.join(ALL)}")
chosen = arguments.parts or [part for part in ALL if part not in ON_REQUEST]


def figure(samples, unit):
    low, middle, high = (
        f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (min(samples), statistics.median(samples), max(samples))
    )
    return f"{middle} {unit} ({low}-{high})"


def ratio(ours, theirs):
    """Of neighbours in time, which a machine's drift hits alike."""
    return statistics.median(mine / other for mine, other in zip(ours, theirs, strict=True))


measures = [part for part in chosen if part in PARTS]
if measures:
    print("| Measure | nbdist | Beside it | Ratio |\n|---|---|---|---|")
for part in measures:
    table = collections.defaultdict(lambda: collections.defaultdict(list))
    for measure, unit, who, value in PARTS[part](arguments.rounds or 3):
        table[measure, unit][who].append(value)
    for (measure, unit), samples in table.items():
        ours = samples.pop("nbdist")
        others = "; ".join(f"{who} {figure(values, unit)}" for who, values in samples.items())
        ratios = "; ".join(f"{ratio(ours, values):.2f}" for values in samples.values())
        print(f"| {measure} | {figure(ours, unit)} | {others} | {ratios} |", flush=True)
for part in chosen:
    if part in guard.COMPARISONS:
        guard.compare(guard.COMPARISONS[part], arguments)
