"""Whether any process grows, over many cells, recoveries and restarts in a real kernel."""

import tempfile
from pathlib import Path

import psutil

from soak import growth
from support.notebook import Notebook

HEALTHY = "%%distributed\nt = torch.ones(1000)\nfor _ in range(8): dist.all_reduce(t)\nprint(rank)\nt.sum()"
HANGS = "%%distributed\nif rank == 0: dist.all_reduce(torch.ones(1000))"
PHASES = (("cells", HEALTHY, "ok", 5000), ("heals", HANGS, "error", 200), ("restarts", "%dist_restart", "ok", 50))
# The guard's record fills up to its bound, and IPython keeps the text of every cell.
ALLOWED = {"MB": 12, "descriptors": 6, "threads": 6, "files": 2}


def run(chance, share):
    with tempfile.TemporaryDirectory() as folder, Notebook(folder, {"TMPDIR": folder}) as notebook:
        notebook.run("%load_ext nbdist\n%dist_init -n 4 --env CUDA_VISIBLE_DEVICES=")
        for name, cell, status, rounds in PHASES:
            warm_up, rounds = round(rounds * share / 4) + 2, round(rounds * share)
            for number in range(warm_up + rounds):
                if number == warm_up:
                    before = _measure(notebook, folder)
                if (result := notebook.attempt(cell)).status != status:
                    yield f"{name}, round {number}: {result.text}"
            yield from growth.findings(f"{rounds} {name}", before, _measure(notebook, folder), ALLOWED)


def _measure(notebook, folder):
    processes = sorted([notebook.process, *notebook.descendants()], key=psutil.Process.create_time)
    return {**growth.measure(processes), "files": [len(list(Path(folder).rglob("*")))]}
