"""Scripts on GPUs: the backend that they ask for, and their time-outs on NCCL."""

import os

import pytest

import nbdist
from nbdist._cli import main
from support.scripts import write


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


def test_a_job_sees_every_gpu_and_a_hang_on_nccl_ends_it(gpus, gpu_job, tmp_path):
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
    job = gpu_job(2, "job.py")
    assert (job.returncode, job.stdout.decode()) == (1, f"{gpus} {visible}\n" * 2)
    assert "rank 0 waits in all_reduce #2 for rank 1, which has finished the script" in job.stderr


CHOOSES_ITS_GPUS = """
import os, sys
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
all_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
if attempt == 0:  # each rank hides all GPUs but the other's
    os.environ["CUDA_VISIBLE_DEVICES"] = all_gpus[1 - rank]
if attempt == 3:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
import torch, torch.distributed as dist
if attempt == 1:  # the same, after the import
    os.environ["CUDA_VISIBLE_DEVICES"] = all_gpus[1 - rank]
assert not torch.cuda.is_initialized()
if attempt == 2:
    torch.cuda.set_device(1 - rank)
device = "cuda" if torch.cuda.is_available() else "cpu"
dist.init_process_group("nccl" if device == "cuda" else "gloo")
dist.all_reduce(total := torch.ones(1, device=device))
print(attempt, rank, total.item(), total.device, min(torch.cuda.device_count(), 2))
dist.barrier()
if rank == 0 and attempt < 3:
    dist.all_reduce(total)
    total.item()
"""


def test_a_job_s_script_chooses_its_gpus_and_is_guarded_on_them(gpu_job, tmp_path):
    write(tmp_path, CHOOSES_ITS_GPUS, head="")
    job = gpu_job(2, "--max-restarts", "3", "job.py")
    assert job.returncode == 0, job.stderr
    assert sorted(job.stdout.decode().splitlines()) == [
        *(f"{attempt} {rank} 2.0 cuda:0 1" for attempt in range(2) for rank in range(2)),
        *(f"2 {rank} 2.0 cuda:{1 - rank} 2" for rank in range(2)),
        *(f"3 {rank} 2.0 cpu 0" for rank in range(2)),
    ]
    assert job.stderr.count("for rank 1, which has finished the script") == 3


def test_a_pool_refuses_a_script_that_asks_for_other_gpus(nccl_pool, tmp_path):
    session = nccl_pool(1)
    choice = "os.environ['CUDA_VISIBLE_DEVICES'] = '7'"
    for lines in ([choice, "import torch"], ["import torch", choice, "torch.distributed.init_process_group('nccl')"]):
        write(tmp_path, "\n".join([*lines, "raise SystemExit('it ran')"]), head="import os\n")
        with pytest.raises(nbdist.RankError, match="sets CUDA_VISIBLE_DEVICES=7, but the pool's ranks have their GPUs"):
            session.run_script(tmp_path / "job.py")


def test_a_handler_saves_from_its_gpu_while_a_peer_waits_on_nccl_for_a_rank_that_has_failed(gpu_job, tmp_path):
    write(
        tmp_path,
        """
        import signal
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        dist.all_reduce(total := torch.ones(1, device="cuda"))

        def save(*_):
            time.sleep(2)
            print("saved", total.item())
            sys.exit(1)

        if rank == 0:
            signal.signal(signal.SIGTERM, save)
        dist.barrier()
        if rank == 0:
            time.sleep(600)
        assert rank == 1, "the cause"
        dist.all_reduce(total)
        total.item()
        """,
    )
    job = gpu_job(3, "job.py")
    assert (job.returncode, job.stdout) == (1, b"saved 3.0\n") and "the cause" in job.stderr, job.stderr


def test_a_kept_job_and_its_replaced_ranks_stay_on_the_gpus_that_the_script_chose(gpu_job, tmp_path):
    write(tmp_path, CHOOSES_ITS_GPUS, head="")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = f"chosen-{os.getpid()}"
    try:
        job = gpu_job(2, "--keep", name, "job.py")
        assert "for rank 1, which has finished the script" in job.stderr
        session = nbdist.attach(name, quiet=True)
        session.restart([1])
        session.run("import os; dist.all_reduce(total := torch.ones(1, device=device)); assert total.item() == 2")
        assert session.pull("os.environ['CUDA_VISIBLE_DEVICES']") == (visible or "0,1").split(",")[1::-1]
        session.detach()
    finally:
        main(["stop", name])


def test_a_job_that_cannot_be_healed_runs_ahead_and_keeps_its_last_checkpoint(gpu_job, tmp_path):
    write(
        tmp_path,
        """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        weight = torch.nn.Parameter(torch.ones(1, device="cuda"))
        weight.grad = torch.ones(1, device="cuda")
        dist.all_reduce(weight.grad)

        def try_to(name, read):
            try:
                print(name, read())
            except BaseException:
                print(name, "refused")

        if rank == 0:
            optimizer = torch.optim.SGD([weight], 0.5)
            dist.all_reduce(weight.grad)
            optimizer.step()
            print("ran ahead, with patches on", [name for name in ("to", "cpu", "item") if name in vars(torch.Tensor)])
        dist.new_group(backend="gloo")
        if rank == 0:
            try:
                print(weight.tolist())
            finally:
                try_to("save", lambda: torch.save(weight, "last.pt"))
                try_to("item", weight.item)
                try_to("cast", lambda: weight.type(torch.FloatTensor))
        """,
    )
    (tmp_path / "last.pt").write_text("the last one")
    job = gpu_job(2, "job.py")
    assert job.returncode == 1 and "rank 0 waits in all_reduce #2 for rank 1" in job.stderr, job.stderr
    lines = ["ran ahead, with patches on []", "save refused", "item refused", "cast refused"]
    assert job.stdout.decode().splitlines() == lines
    assert (tmp_path / "last.pt").read_text() == "the last one"


def test_a_kept_job_spares_its_checkpoint_and_says_that_its_gpu_ran_on(gpu_job, tmp_path):
    write(
        tmp_path,
        """
        torch.cuda.set_device(rank)
        dist.init_process_group("nccl")
        weight = torch.zeros(1, device="cuda")
        try:
            for _ in range(2 - rank):
                dist.all_reduce(gradient := torch.ones(1, device="cuda"))
                weight -= gradient
                weight.item()
        finally:
            if rank == 0:
                torch.save(weight, "last.pt")
        """,
    )
    (tmp_path / "last.pt").write_text("the last one")
    name = f"ran-on-{os.getpid()}"
    try:
        job = gpu_job(2, "--keep", name, "job.py")
    finally:
        main(["stop", name])
    assert "The GPU of rank 0 ran on past an aborted operation" in job.stderr, job.stderr
    assert (tmp_path / "last.pt").read_text() == "the last one"
