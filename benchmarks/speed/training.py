"""How soon four ranks have taken their first DDP step with Adam."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from speed.tools import Nbdist
from support.scripts import NBDIST, TORCHRUN, launch, write

FIRST_STEP = """
import time
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(1, 8)).sum().backward()
optimizer.step()
dist.barrier()
if rank == 0:
    print(time.time())
dist.destroy_process_group()
"""
START = "%load_ext nbdist\n%dist_init -n 4"
NOTEBOOK = "Start to first DDP step"
SECONDS_TO_THINK = 6  # between a cell and a restart, in which the supervisor imports torch's compiler


def first_step(rounds):
    cell = f"%%distributed\n{FIRST_STEP}"
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), FIRST_STEP)

        def script_seconds(launcher):
            began = time.time()
            job = launch(folder, "--standalone", "--nproc-per-node", "4", "job.py", launcher=launcher)
            return float(job.stdout) - began

        for _ in range(rounds):
            stock = script_seconds(TORCHRUN)
            for measure in ("`nbdist run`: to the first DDP step", NOTEBOOK):
                yield measure, "s", "torchrun", stock
            yield "`nbdist run`: to the first DDP step", "s", "nbdist", script_seconds(NBDIST)
            with Nbdist() as tool:
                yield NOTEBOOK, "s", tool.name, tool.seconds(START, cell)
                time.sleep(SECONDS_TO_THINK)
                yield "`%dist_restart` and a first DDP step", "s", tool.name, tool.seconds("%dist_restart", cell)
            began = time.perf_counter()
            subprocess.run([sys.executable, "-c", "import torch"], check=True)
            yield "`%dist_restart` and a first DDP step", "s", "`import torch`", time.perf_counter() - began
