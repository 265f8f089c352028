"""What nbdist adds to a step, against torchrun.

The sides stay alive and take short turns, since their differences are smaller than a machine's drift. Each round has
new processes, since where the scheduler puts a side's threads can move its times by 20%.
"""

import collections
import contextlib
import dataclasses
import itertools
import statistics
import sys
import time

import psutil

from speed import sides
from speed.sides import BASELINE, Gpus, OneHost, TwoHosts
from support import wait_until

DELAYED = "fsdp2-delayed"
"""The workload `fsdp2`, with each packet between the two hosts late by DELAY seconds."""
DELAY = 0.001
ISENDS = ("isends-2000", "isends-20000")
TITLES = {"cell": "A cell", "run": "`nbdist run`", "control": "torchrun again"}


@dataclasses.dataclass
class Comparison:
    title: str
    hosts: type
    extras: tuple = ()
    """The workloads that it has beside those in WORKLOADS."""
    extras_only: bool = False
    clock: str = "wall"
    rounds: int = 3
    turns: int = 6
    turn_seconds: float = 0.15


COMPARISONS = {
    "one-host": Comparison("gloo on one host, wall time", OneHost, ("torchtitan",)),
    "two-hosts": Comparison("gloo on two hosts, wall time", TwoHosts, ("torchtitan", DELAYED), rounds=2),
    "isends": Comparison("Many pending `isend`s, wall time", OneHost, ISENDS, extras_only=True, rounds=2, turns=2),
    "nccl": Comparison("NCCL, CPU time of the issuing threads", Gpus, clock="cpu", turn_seconds=0.1),
}


def add_arguments(parser):
    group = parser.add_argument_group(f"for {', '.join(COMPARISONS)}")
    group.add_argument("--workloads", nargs="+", metavar="NAME", help=f"those of workloads.py, or {DELAYED}")
    group.add_argument(
        "--sides",
        nargs="+",
        choices=sides.SIDES,
        default=["cell", "run"],
        help="what to compare with torchrun. `control` is torchrun again, which shows the noise",
    )
    group.add_argument("--turns", type=int, help="for each side and workload, in each round")


def compare(comparison, arguments):
    """Prints a table, with a row for each workload and a column for each side."""
    workloads = choose_workloads(comparison, arguments.workloads)
    names = list(dict.fromkeys([BASELINE, *arguments.sides]))
    turns = arguments.turns or comparison.turns
    rounds = arguments.rounds or comparison.rounds
    table = collections.defaultdict(list)
    idle = []
    for number in range(rounds):
        with sides.started(comparison.hosts, rotated(names, number)) as (hosts, running):
            for workload in workloads:
                with hosts.delayed(DELAY) if workload == DELAYED else contextlib.nullcontext():
                    seconds = take_turns(running, "fsdp2" if workload == DELAYED else workload, comparison, turns)
                table[workload].append(seconds)
                ratios = ", ".join(f"{name} {ratio([seconds], name):.2f}" for name in names[1:])
                print(f"round {number + 1}, {workload}: {ratios}", file=sys.stderr)
            idle.append(load(1))
    print(f"\n| {comparison.title} | torchrun | {' | '.join(TITLES[name] for name in names[1:])} |")
    print("|---" * (len(names) + 1) + "|")
    for workload, results in table.items():
        print(row(workload, results, names[1:]))
    print(f"\nRounds: {rounds}, of {turns} turns. In brackets, the lowest and the highest round's ratio.", end=" ")
    print(f"Between turns, all sides together took {statistics.mean(idle):.0%} of a core.", flush=True)


def choose_workloads(comparison, wanted):
    # Only now, since this process would share torch's pages with the ranks whose memory other parts measure.
    from speed.workloads import WORKLOADS

    known = comparison.extras if comparison.extras_only else (*WORKLOADS, *comparison.extras)
    for name in wanted or ():
        if name not in known:
            sys.exit(f"This part has no workload {name!r}. Choose from {', '.join(known)}.")
    chosen = [name for name in known if not wanted or name in wanted]
    if "torchtitan" in chosen and not sides.TORCHTITAN.is_dir():
        sys.exit("torchtitan is not installed. Run `make build/torchtitan.installed`, or choose other --workloads.")
    return chosen


def rotated(names, places):
    places %= len(names)
    return names[places:] + names[:places]


def take_turns(running, workload, comparison, turns):
    """Returns each side's seconds for a step, turn by turn. Every other turn reverses the previous one's order."""
    count = warm_up(running, workload, comparison.turn_seconds)
    await_quiet()
    seconds = {name: [] for name in running}
    for turn in range(turns):
        order = rotated(list(running), turn // 2)
        for name in reversed(order) if turn % 2 else order:
            seconds[name].append(running[name].turn(workload, count)[comparison.clock])
    return seconds


def warm_up(running, workload, turn_seconds):
    """Takes ever longer turns on every side. Returns how many steps fill a turn under torchrun."""
    for side in running.values():
        side.turn(workload, 1)  # builds, connects and compiles
    count = 2
    while True:
        seconds = {name: side.turn(workload, count)["wall"] for name, side in running.items()}
        if count * seconds[BASELINE] > turn_seconds / 4:
            return max(2, round(turn_seconds / seconds[BASELINE]))
        count *= 4


def await_quiet():
    """Waits until the sides have done what they do only once, such as a supervisor's import of torch's compiler."""
    wait_until(lambda: load(0.2) < 0.3)


def load(seconds):
    """The share of a core that all sides take. While they wait for their turns, each bears the others' load."""
    processes = psutil.Process().children(recursive=True)
    before = cpu_seconds(processes)
    time.sleep(seconds)
    after = cpu_seconds(processes)
    return sum(after[process] - before[process] for process in after) / seconds


def cpu_seconds(processes):
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def ratio(rounds, name):
    """The geometric mean over neighbouring turns, without the highest and the lowest sixth.

    A median would be less steady, and would hide a cost that comes in only some turns.
    """
    ratios = []
    for seconds in rounds:
        ratios += [ours / theirs for ours, theirs in zip(seconds[name], seconds[BASELINE], strict=True)]
    outliers = len(ratios) // 6
    return statistics.geometric_mean(sorted(ratios)[outliers : len(ratios) - outliers])


def row(workload, rounds, names):
    baseline = statistics.median(itertools.chain.from_iterable(seconds[BASELINE] for seconds in rounds))
    cells = [workload, f"{1e3 * baseline:.3g} ms"]
    for name in names:
        each = [ratio([seconds], name) for seconds in rounds]
        cells.append(f"{ratio(rounds, name):.2f} ({min(each):.2f}-{max(each):.2f})")
    return f"| {' | '.join(cells)} |"
