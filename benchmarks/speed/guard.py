"""What the guard costs, on two ranks beside torchrun."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from speed.tools import Nbdist

SCRIPT = Path(__file__).with_name("guard_turns.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]


def overhead(rounds):
    """Both pairs of ranks stay alive and take short turns, since the differences are smaller than a machine's drift."""
    for _ in range(rounds):
        with Nbdist() as tool, _torchrun(tool.folder) as torchrun_turn:
            tool.run("%load_ext nbdist\n%dist_init -n 2 --env OMP_NUM_THREADS=1")
            tool.run(f"%%distributed\n{SCRIPT.read_text()}")
            for _ in range(16):
                for who, text in (
                    ("torchrun", torchrun_turn()),
                    ("nbdist", tool.run("%%distributed\ntake_turn()").text),
                ):
                    for measure, value in json.loads(text.partition("figures ")[2].splitlines()[0]).items():
                        yield f"{measure}, guard on", "ms", who, value


@contextlib.contextmanager
def _torchrun(folder):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "TURNS": folder}
    command = [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", SCRIPT]
    paths = [f"{folder}/{rank}" for rank in range(2)]
    for path in paths:
        os.mkfifo(path)
    with (
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process,
        open(paths[0], "w") as first,
        open(paths[1], "w") as second,
    ):

        def turn():
            for pipe in (first, second):
                print(file=pipe, flush=True)
            return next(line for line in process.stdout if "figures" in line)

        yield turn
