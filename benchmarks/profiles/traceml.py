"""TraceML's verdict on each planted cause. It needs `traceml-ai` on PYTHONPATH, and changes to each script."""

import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from profiles.causes import chosen
from support.slow_training import PRELUDE

STEPS = 30  # it is confident from 20 up
SCRIPT = """
import torch, torch.distributed as dist
import traceml_ai as traceml
dist.init_process_group("gloo")
rank, world_size, device = dist.get_rank(), dist.get_world_size(), torch.device("cpu")
{prelude}
def train(steps):  # without a DataLoader, TraceML gives no verdict
    for step in DataLoader(range(steps), batch_size=None):
        one_step(step)
bug = True
{source}
traceml.init(mode="auto")
build()
untraced = {step}
def {step}(argument):
    with traceml.trace_step(model):
        untraced(argument)
train({steps})
dist.destroy_process_group()
"""
LAUNCH = "import sys; from traceml_ai.launcher.cli import main; sys.exit(main())"


def measure(words, verbose):
    print("| Cause | TraceML's verdict | Why |\n|---|---|---|")
    for name, cause in chosen(words).items():
        output = _run(cause)
        found = (re.search(rf"{label}: (.*?)\s*\|", output) for label in ("Verdict", "Why"))
        print(f"| {name} | {' | '.join(match[1] if match else 'none' for match in found)} |", flush=True)
        if verbose:
            print(output)


def _run(cause):
    step = "learn" if "def train(" in cause.source else "one_step"  # TraceML times a loader outside the step
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(SCRIPT.format(prelude=PRELUDE, source=cause.source, step=step, steps=STEPS))
        ports = ["--master-port", _free_port(), "--aggregator-port", _free_port()]
        command = [sys.executable, "-c", LAUNCH, "run", "job.py", "--nproc-per-node", str(cause.size), *ports]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=170, check=False)
    return done.stdout + done.stderr


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
