"""`make bench-profile`: prints the figures on profiles in docs/performance.md and docs/reliability.md."""

import argparse

from profiles import causes, cost, scale, traceml

PARTS = {
    "causes": causes.measure,
    "cost": cost.measure,
    "ranks": scale.many_ranks,
    "steps": scale.many_steps,
    "traceml": traceml.measure,
}

parser = argparse.ArgumentParser(prog="profiles", description=__doc__)
parser.add_argument("part", choices=PARTS)
parser.add_argument("words", nargs="*", metavar="WORD", help="only the cases whose names hold one of these")
parser.add_argument("-v", "--verbose", action="store_true", help="print each verdict in full")
arguments = parser.parse_args()
PARTS[arguments.part](arguments.words, arguments.verbose)
