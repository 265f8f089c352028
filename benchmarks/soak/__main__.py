"""`make soak`: seeded and bounded. Prints a line per finding, and fails if there is one."""

import argparse
import random
import sys
import time

from soak import faults, healthy, leaks, long_cells, stops

PARTS = {
    "faults": faults.run,
    "stops": stops.run,
    "healthy": healthy.run,
    "leaks": leaks.run,
    "long-cells": long_cells.run,
}

parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--share", type=float, default=1.0, help="of the full number of rounds")
arguments = parser.parse_args()

findings = 0
for name in arguments.parts or PARTS:
    began = time.monotonic()
    for finding in PARTS[name](random.Random(arguments.seed), arguments.share):
        findings += 1
        print(f"FINDING in {name}: {finding}", flush=True)
    print(f"{name} took {time.monotonic() - began:.0f} s", flush=True)
print(f"{findings} findings")
sys.exit(findings > 0)
