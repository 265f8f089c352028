"""`nbdist run` beside torchrun, from the command to its exit. The two take turns."""

import tempfile
import time
from pathlib import Path

from support.scripts import NBDIST, TORCHRUN, launch, write

FIRST_ALL_REDUCE = """
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if rank == 0:
    print(time.time())
if sys.argv[1] == "error":
    1 / 0 if rank == 0 else time.sleep(600)
if sys.argv[1] == "missing" and rank:
    dist.barrier()
dist.destroy_process_group()
"""


def start(rounds):
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name), FIRST_ALL_REDUCE)

        def times(launcher, ending):
            began = time.time()
            job = launch(folder, "--standalone", "--nproc-per-node", "4", "job.py", ending, launcher=launcher)
            assert (job.returncode == 0) == (ending == "ok"), job.stderr
            return float(job.stdout) - began, time.time() - float(job.stdout)

        for _ in range(rounds):
            for who, launcher in (("nbdist", NBDIST), ("torchrun", TORCHRUN)):
                to_start, to_end = times(launcher, "ok")
                yield "`nbdist run`: to the first all_reduce, 4 ranks", "s", who, to_start
                yield "`nbdist run`: from the script's end to the exit", "s", who, to_end
                yield "`nbdist run`: from an error to the exit", "s", who, times(launcher, "error")[1]
            yield "`nbdist run`: from a hang to the exit", "s", "nbdist", times(NBDIST, "missing")[1]
