"""Jobs of several commands on NCCL."""

import os
import sys

import pytest

from support.nodes import WRAP, Nodes
from support.scripts import write

JOB = """
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
for _ in range(2 - rank):
    dist.all_reduce(total := torch.ones(1, device="cuda"))
    print(dist.get_backend(), total.device, total.item())
"""


@pytest.mark.parametrize("command", ["run", "wrap"])
def test_each_command_gets_its_gpu_and_the_report_on_a_hang(gpus, devices, tmp_path, command):
    if gpus < 2:
        pytest.skip("needs 2 GPUs")
    write(tmp_path, JOB)
    with Nodes(tmp_path) as nodes:
        port = nodes.port()
        both = []
        for rank in (0, 1):
            if command == "run":
                words = ("--nnodes", "2", "--node-rank", str(rank), "--master-port", port, "job.py")
                both.append(nodes.start(*words, CUDA_VISIBLE_DEVICES=devices[rank].token))
            else:
                variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
                variables["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
                both.append(nodes.start("--port", port, "job.py", launcher=(sys.executable, *WRAP), **variables))
        assert [node.status() for node in both] == [1, 1]
    second_gpu = 0 if command == "run" else 1
    assert [node.out for node in both] == ["nccl cuda:0 2.0\n", f"nccl cuda:{second_gpu} 2.0\n"], both[0].err
    assert "all_reduce #2" in both[0].err
    assert "NCCL is not in use" not in both[0].err
    assert ("HangError" in both[1].err) == (command == "run")
