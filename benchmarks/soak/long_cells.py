"""Whether any process grows within one cell, over a million collectives and over 2,000 groups."""

import contextlib

import psutil

import nbdist
from soak import growth
from support import wait_until

SET_UP = """
one = torch.zeros(1)
def collectives(count):
    for _ in range(count):
        dist.all_reduce(one)
def groups(count):
    for _ in range(count):
        group = dist.new_group()
        dist.all_reduce(one, group=group)
        dist.destroy_process_group(group)
"""
PHASES = {"collectives": (20_000, 1_000_000), "groups": (100, 2000)}
"""The rounds that fill the guard's bounded records, and those that are measured."""
ALLOWED = {"MB": 8, "descriptors": 6, "threads": 6}


def run(chance, share):
    with nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run(SET_UP)
        processes = psutil.Process().children(recursive=True)
        for name, (warm_up, rounds) in PHASES.items():
            session.run(f"{name}({warm_up})")
            before = growth.measure(processes)
            session.run(f"{name}({(rounds := round(rounds * share))})")
            _let_groups_close(processes, sum(before["descriptors"]))
            yield from growth.findings(f"{rounds} {name} in one cell", before, growth.measure(processes), ALLOWED)


def _let_groups_close(processes, descriptors):
    """A destroyed group is freed on another thread, which may still be at work when the cell ends."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: sum(process.num_fds() for process in processes) <= descriptors, 10)
