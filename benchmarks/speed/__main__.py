"""`make bench`: prints the table of docs/performance.md."""

import argparse
import collections
import statistics

from speed import alone, check, guard, live, rivals, scripts, training, unguarded

PARTS = {
    "start": rivals.start,
    "scripts": scripts.start,
    "training": training.first_step,
    "cells": rivals.cells,
    "guard": guard.overhead,
    "one-host": unguarded.one_host,
    "two-hosts": unguarded.two_hosts,
    "live": live.looks,
    "check": check.checks,
    "faults": alone.faults,
    "attaching": alone.attaching,
    "footprint": alone.footprint,
    "scale": alone.scale,
}
ON_REQUEST = {"nccl": unguarded.nccl}

parser = argparse.ArgumentParser(prog="speed", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS | ON_REQUEST))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()


def figure(samples, unit):
    low, middle, high = (
        f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in (min(samples), statistics.median(samples), max(samples))
    )
    return f"{middle} {unit} ({low}-{high})"


def ratio(ours, theirs):
    """Of neighbours in time, which a machine's drift hits alike."""
    return statistics.median(mine / other for mine, other in zip(ours, theirs, strict=True))


print("| Measure | nbdist | Beside it | Ratio |\n|---|---|---|---|")
for part in arguments.parts or PARTS:
    table = collections.defaultdict(lambda: collections.defaultdict(list))
    for measure, unit, who, value in (PARTS | ON_REQUEST)[part](arguments.rounds):
        table[measure, unit][who].append(value)
    for (measure, unit), samples in table.items():
        ours = samples.pop("nbdist")
        others = "; ".join(f"{who} {figure(values, unit)}" for who, values in samples.items())
        ratios = "; ".join(f"{ratio(ours, values):.2f}" for values in samples.values())
        print(f"| {measure} | {figure(ours, unit)} | {others} | {ratios} |", flush=True)
