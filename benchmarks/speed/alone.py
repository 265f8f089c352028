"""Measures that have no rival."""

import os
import random
import re
import time
from pathlib import Path

from nbdist._diagnosis import explain, judge
from speed.tools import ALL_REDUCE, Nbdist
from support.late_hangs import LateHang
from support.simulation import Simulation

HANGS = {
    "missing": "if rank: dist.barrier()",
    "mismatch": "dist.all_reduce(torch.ones(1 + (rank == 0)))",
    "deadlock": "dist.recv(torch.ones(1), (rank + 1) % world_size)",
}


def faults(rounds):
    chance = random.Random(0)
    with Nbdist() as tool:
        tool.start(4)
        tool.run("%%distributed\nimport time")
        for kind in [*HANGS] * rounds * 2:
            verdict, healing = _hang(tool, kind, 1 + chance.random())
            yield f"Verdict after the last rank blocks: {kind}", "s", tool.name, verdict
            yield "Healing, 4 ranks", "s", tool.name, healing
        for _ in range(rounds):
            cell = tool.submit("%%distributed\nif rank == 0: time.sleep(600)\ndist.barrier()")
            time.sleep(1)
            began = time.perf_counter()
            tool.manager.interrupt_kernel()
            tool.finish(cell)
            yield "Stop button inside a collective, with healing", "s", tool.name, time.perf_counter() - began


def _hang(tool, kind, delay):
    """The report holds the moment of its verdict. All that follows until the cell's end counts as healing."""
    began = time.perf_counter()
    report = tool.attempt(f"%%distributed\ntime.sleep({delay})\n{HANGS[kind]}").report
    assert report["kind"] == kind
    return report["seconds"] - delay, time.perf_counter() - began - report["seconds"]


def attaching(rounds):
    init = f"%load_ext nbdist\n%dist_init -n 4 --keep bench-{os.getpid()} --keep-timeout 60 --allow-rerun"
    with Nbdist() as tool:
        tool.run(init)
        tool.run("%%distributed --background\nimport time\nwhile True: time.sleep(0.1); print('step')")
        tool.run("%dist_detach")
    for number in range(rounds):
        with Nbdist() as tool:
            yield "Attaching a new kernel to 4 busy ranks, with `%load_ext`", "s", tool.name, tool.seconds(init)
            tool.run("%dist_shutdown" if number == rounds - 1 else "%dist_detach")


def footprint(rounds):
    with Nbdist() as tool:
        tool.start(4)
        processes = [tool.process, *tool.descendants()]
        for _ in range(rounds):
            before = _cpu_seconds(processes)
            time.sleep(4)
            yield (
                "An idle pool of 4 ranks, with its kernel",
                "% of a core",
                tool.name,
                25 * (_cpu_seconds(processes) - before),
            )
        tool.run("import torch")
        tool.run("%%rank 0\ntensor = torch.ones(250_000_000)")
        tool.run("%dist_pull tensor -r 0")
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{tool.process.pid}/status").read_text())
        yield "Peak memory of a kernel that pulls 1 GB", "MB", tool.name, int(peak[1]) * 1024 / 1e6


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def scale(rounds):
    for size in (16, 64):
        with Nbdist() as tool:
            start = tool.start(size)
            if size == 64:  # the others are measured beside ipyparallel
                yield f"{size} ranks: start to first all_reduce", "s", tool.name, start
                yield f"{size} ranks: memory", "MB", tool.name, tool.megabytes()
            tool.run(f"%%distributed\nimport time\n{ALL_REDUCE}")
            for _ in range(rounds):
                yield f"{size} ranks: an empty cell", "ms", tool.name, 1e3 * tool.seconds("%%distributed\npass")
                verdict, healing = _hang(tool, "missing", 1)
                yield f"{size} ranks: verdict", "s", tool.name, verdict
                yield f"{size} ranks: healing", "s", tool.name, healing
    for kind in HANGS:
        views = Simulation.at_scale(kind, 1024).views()
        for _ in range(rounds):
            began = time.perf_counter()
            explain(judge(views), views)
            yield f"Diagnosis of 1,024 simulated ranks: {kind}", "ms", "nbdist", 1e3 * (time.perf_counter() - began)


def late_hangs(rounds):
    """From the moment of a hang, with the wait for the next look and the coordinator's CPU time, but no sockets."""
    chance = random.Random(0)
    for kind in [*HANGS] * rounds:
        seconds = LateHang(chance, 1024, is_timed=True).seconds_to_the_verdict(kind, after=chance.uniform(2, 22))
        yield f"Verdict on 1,024 simulated ranks, with polling: {kind}", "s", "nbdist", seconds
