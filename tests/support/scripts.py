"""Starts scripts under `nbdist run`, and under torchrun to compare with."""

import contextlib
import os
import subprocess
import sys
import textwrap

import psutil

from support import PATIENCE

NBDIST = (sys.executable, "-m", "nbdist", "run")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
HEAD = "import os, sys, time, torch, torch.distributed as dist\nrank = int(os.environ['RANK'])\n"


def write(folder, code, name="job.py", head=HEAD):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(head + textwrap.dedent(code))


@contextlib.contextmanager
def started(folder, *words, launcher=NBDIST, env=None, **streams):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    environment = {name: value for name, value in environment.items() if value is not None}
    with subprocess.Popen([*launcher, *words], cwd=folder, env=environment, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    return subprocess.CompletedProcess(process.args, process.returncode, out, (err or b"").decode(errors="replace"))


def launch(folder, *words, **settings):
    """stdout stays bytes."""
    with started(folder, *words, **settings) as process:
        return finish(process)


def signal_every_process(root, number):
    """Signal the process and its descendants, as Slurm and systemd do."""
    for process in [*reversed(psutil.Process(root).children(recursive=True)), psutil.Process(root)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
