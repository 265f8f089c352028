"""A job on NCCL in which one rank stalls outside a collective."""

import json
import os
import signal

import pytest

from support import wait_until
from support.scripts import finish, started, write


@pytest.mark.parametrize(("seconds", "kind"), [(6, "timeout"), (600, "interrupted")])
def test_a_time_out_or_sigterm_blames_the_stalled_rank(gpus, tmp_path, seconds, kind):
    if gpus < 2:
        pytest.skip("needs 2 GPUs")
    write(
        tmp_path,
        f"""
        import datetime
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        group = dist.new_group(timeout=datetime.timedelta(seconds={seconds}))
        total = torch.ones(1, device="cuda")
        for step in range(2):
            if rank == step == 1:
                time.sleep(600)
            dist.all_reduce(total, group=group)
            total.item()
        """,
    )
    log = tmp_path / "log"
    words = ("--nproc-per-node", "2", "--report", "report.json", "job.py")
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with log.open("w") as file, started(tmp_path, *words, env=env, stderr=file) as process:
        if kind == "interrupted":
            wait_until(lambda: "time.sleep(600)" in log.read_text())
            process.send_signal(signal.SIGTERM)
        assert finish(process).returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["kind"], report["blame"]) == (kind, [1]), log.read_text()
    assert report["rows"][1]["site"]["source"] == "time.sleep(600)"
