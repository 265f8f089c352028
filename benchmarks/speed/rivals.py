"""Beside ipyparallel's %%px. The two take turns, so that a busy moment hits both."""

import subprocess
import sys
import time

from speed.tools import Ipyparallel, Nbdist


def start(rounds):
    for _ in range(rounds):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        bare = time.perf_counter() - began
        for size in (4, 16):
            for kind in (Nbdist, Ipyparallel):
                with kind() as tool:
                    yield f"Start to first all_reduce, {size} ranks", "s", tool.name, tool.start(size)
                    yield f"Memory (summed PSS), {size} ranks", "MB", tool.name, tool.megabytes()
                    if (kind, size) == (Nbdist, 4):
                        yield "`%dist_restart` of 4 ranks", "s", tool.name, tool.seconds("%dist_restart")
        yield "Start to first all_reduce, 4 ranks", "s", "`import torch`", bare
        yield "`%dist_restart` of 4 ranks", "s", "`import torch`", bare


def cells(rounds):
    with Nbdist() as ours, Ipyparallel() as theirs:
        for tool in (ours, theirs):
            tool.start(4)
            tool.run(f"{tool.magic}\nimport time")
            tool.run("import numpy\narray = numpy.ones(256_000_000, numpy.uint8)")
        for tool in (ours, theirs) * rounds * 10:
            yield "An empty cell, 4 ranks", "ms", tool.name, 1e3 * tool.seconds(f"{tool.magic}\npass")
        for tool in (ours, theirs) * rounds * 2:
            yield "First printed line", "ms", tool.name, 1e3 * _first_line(tool)
        for tool in (ours, theirs) * rounds:
            flood = f"{tool.magic}\nfor line in range(20_000): print(rank, line)"
            yield "20,000 lines from each of 4 ranks", "s", tool.name, tool.seconds(flood)
        for tool in (ours, theirs) * rounds:
            yield "Push of 256 MB to 4 ranks", "s", tool.name, tool.seconds(tool.push)
            yield "Pull of 256 MB from one rank", "s", tool.name, tool.seconds(tool.pull)
            theirs.run("client.purge_everything()")  # it keeps every value, and would run out of memory


def _first_line(tool):
    began = time.perf_counter()
    cell = tool.submit(f"{tool.magic}\nprint('first')\ntime.sleep(0.5)")
    tool.until(lambda: "first" in cell.text)
    seconds = time.perf_counter() - began
    tool.finish(cell)
    return seconds
