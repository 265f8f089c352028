"""What the guard costs, on two ranks beside torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

from speed.tools import Nbdist

SCRIPT = Path(__file__).with_name("workloads.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]


def overhead(rounds):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", SCRIPT]
    with Nbdist() as tool:
        tool.run("%load_ext nbdist\n%dist_init -n 2 --env OMP_NUM_THREADS=1")
        for _ in range(2 * rounds):
            tool.run("%dist_restart")
            ours = tool.run(f"%%distributed\n{SCRIPT.read_text()}").text
            theirs = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
            for who, text in (("nbdist", ours), ("torchrun", theirs)):
                for measure, value in json.loads(text.partition("figures ")[2].splitlines()[0]).items():
                    yield f"{measure}, guard on", "ms", who, value
