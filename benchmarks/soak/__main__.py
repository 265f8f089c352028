"""`make soak`: seeded and bounded. Prints a line per finding, and fails if there is one."""

import argparse
import functools
import random
import sys
import time

from soak import faults, healthy, leaks, lines, long_cells, sequences, stops, verifying

PARTS = {
    "faults": faults.run,
    "stops": stops.run,
    "lines": lines.run,
    "healthy": healthy.run,
    "leaks": leaks.run,
    "long-cells": long_cells.run,
    "sequences": sequences.run,
    "verifying": verifying.run,
}


def every_nth(text):
    """`2/3` is the second of three processes, which takes every third sequence."""
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--share", type=float, default=1.0, help="of the full number of rounds")
parser.add_argument("--split", type=every_nth, default="1/1", metavar="I/N", help="play only this Nth of the sequences")
parser.add_argument("--replay", type=int, nargs="+", default=(), metavar="SEED", help="play only these sequences")
arguments = parser.parse_args()
PARTS["sequences"] = functools.partial(sequences.run, slice_of_seeds=arguments.split, replay=arguments.replay)

findings = 0
for name in arguments.parts or PARTS:
    began = time.monotonic()
    for finding in PARTS[name](random.Random(arguments.seed), arguments.share):
        findings += 1
        print(f"FINDING in {name}: {finding}", flush=True)
    print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
print(f"{findings} findings")
sys.exit(findings > 0)
