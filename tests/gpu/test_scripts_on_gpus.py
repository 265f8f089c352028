"""Scripts on GPUs: the backend that they ask for, and their time-outs on NCCL."""

import os

import pytest

import nbdist
from support.scripts import launch, write


def test_a_script_gets_its_backend_and_its_time_out_holds_on_nccl(nccl_pool, tmp_path):
    session = nccl_pool(2)
    write(
        tmp_path,
        """
        import datetime
        dist.init_process_group(sys.argv[1], timeout=datetime.timedelta(seconds=float(sys.argv[2])))
        group = dist.new_group()
        carriers = [type(each._get_backend(torch.device("cuda"))).__name__ for each in (dist.group.WORLD, group)]
        dist.all_reduce(total := torch.ones(1, device="cuda"), group=group)
        seen = dist.get_backend(), carriers, total.item()
        if sys.argv[3:]:
            dist.all_reduce(total)
            while rank == 1 and not os.path.exists(sys.argv[3]):
                time.sleep(0.01)
            try:
                dist.all_reduce(total)
                total.item()
            finally:
                open(sys.argv[3], "w").close()
        dist.destroy_process_group()
        """,
    )
    for backend, carrier in (("gloo", "ProcessGroupGloo"), ("nccl", "ProcessGroupNCCL")):
        session.run_script(tmp_path / "job.py", backend, 600)
        assert session.pull("seen") == [(backend, [carrier] * 2, 2.0)] * 2
    with pytest.raises(nbdist.RankError, match=r"all_reduce #\d+ ran into its group's time-out of 3 s") as raised:
        session.run_script(tmp_path / "job.py", "nccl", 3, tmp_path / "given up")
    assert raised.value.report.blame == [0]
    session.run("dist.all_reduce(total := torch.ones(1, device=device)); assert total.item() == 2")


def test_a_job_sees_every_gpu_and_a_hang_on_nccl_ends_it(gpus, tmp_path):
    if gpus < 2:
        pytest.skip("needs 2 GPUs")
    write(
        tmp_path,
        """
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        print(torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES"))
        for _ in range(2 - rank):
            dist.all_reduce(total := torch.ones(1, device="cuda"))
            total.item()
        """,
    )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    job = launch(tmp_path, "--nproc-per-node", "2", "job.py", env={"CUDA_VISIBLE_DEVICES": visible})
    assert (job.returncode, job.stdout.decode()) == (1, f"{gpus} {visible}\n" * 2)
    assert "rank 0 waits in all_reduce #2 for rank 1, which has finished the script" in job.stderr
