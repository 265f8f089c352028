"""Pools through a real Slurm, with two nodes."""

import contextlib
import shlex
import sys

import psutil
import pytest

from clusters.lab import ALL_REDUCE, ENGINES, pulled
from support import is_running, wait_until


@pytest.fixture(scope="module")
def slurm(lab, slurm_env):
    return lambda command: lab.login.run(command, **slurm_env).strip()


@pytest.fixture(scope="module")
def login(lab, slurm_env, tmp_path_factory):
    with lab.notebook(tmp_path_factory.mktemp("login"), **slurm_env) as notebook:
        yield notebook


@pytest.fixture
def nothing_left(lab, slurm):
    def check():
        wait_until(lambda: not slurm("squeue -h"))
        lab.await_nothing_left()
        wait_until(lambda: not any(lab.scratch("login").glob("nbdist-*")))  # srun passes the notebook's TMPDIR on

    return check


@contextlib.contextmanager
def someone_elses_job(slurm, options):
    job = slurm(f"salloc --no-shell -J other {options} 2>&1").split("Granted job allocation ")[1].split()[0]
    try:
        yield job
    finally:
        slurm(f"scancel {job}")


def waiting_cell(notebook):
    cell = notebook.submit("%%distributed\nimport time\nprint('begun')\ntime.sleep(rank and 600)\ndist.barrier()")
    notebook.until(lambda: "begun" in cell.text)
    return cell


def test_an_allocation_is_requested_used_and_given_back(lab, login, slurm, nothing_left):
    with lab.capture() as packets:
        started = login.run('%dist_init --slurm "-N 2 --gpus-per-node 2 -t 60 --network=job_vni"')
        login.run("%%distributed\nimport os\nkept = rank\nprint('x' * 100_000)")
    assert "4 ranks on the CPU of gpu1 and gpu2" in started.text
    key = login.run(ENGINES + "print(engines.keys.signing)").text.strip()
    assert b"@nbdist-sealed " in packets and b"@nbdist " not in packets and key.encode() not in packets
    login.run(ALL_REDUCE)
    found = pulled(login, "os.uname().nodename, os.environ['SLURM_PROCID'], os.environ['CUDA_VISIBLE_DEVICES']")
    assert found == [("gpu1", "0", "0,1"), ("gpu1", "1", "0,1"), ("gpu2", "2", "0,1"), ("gpu2", "3", "0,1")]

    assert pulled(login, "os.environ['SLURM_NETWORK']") == ["job_vni"] * 4

    supervisor = psutil.Process(pulled(login, "os.getppid()", 3))
    cell = login.submit("%%distributed\nprint('begun')\nwhile True: dist.barrier()")
    login.until(lambda: "begun" in cell.text)
    supervisor.kill()
    assert "the supervisor on gpu2 was killed by SIGKILL" in login.finish(cell).report["summary"]
    login.run("%dist_restart")
    login.run(ALL_REDUCE)
    assert pulled(login, "globals().get('kept')") == [0, 1, None, None]

    login.run("%dist_shutdown")
    assert login.descendants() == []
    nothing_left()


def test_scancel_and_the_time_limit_are_reported_as_such(login, slurm, nothing_left):
    login.run('%dist_init -n 2 --slurm "-N 2 -t 60"')
    cell, job = waiting_cell(login), slurm("squeue -h -o %i")
    slurm(f"scancel {job}")
    assert f"Slurm job {job} was cancelled, and ranks 0-1 ended with it." in login.finish(cell).text

    login.run("%dist_restart")
    login.run(ALL_REDUCE)
    cell, job = waiting_cell(login), slurm("squeue -h -o %i")
    slurm(f"scontrol update job={job} EndTime=now+2")  # Slurm looks at the limits twice a minute
    assert f"Slurm job {job} reached its time limit" in login.finish(cell).text
    login.run("%dist_shutdown")
    nothing_left()


def test_the_queue_is_shown_and_the_stop_button_leaves_it(login, slurm, nothing_left):
    with someone_elses_job(slurm, "-N 2 --exclusive"):
        cell = login.attempt('%dist_init --slurm "-N2"', stop_when=lambda cell: "is pending (Resources)" in cell.text)
        assert "KeyboardInterrupt" in cell.text
        assert slurm("squeue -h -o %j") == "other"
    nothing_left()


def test_a_killed_kernel_gives_back_its_jobs_running_or_queued(lab, slurm_env, nothing_left, tmp_path):
    with lab.notebook(tmp_path, **slurm_env) as notebook:
        notebook.run('%dist_init -n 2 --slurm "-N 2 --exclusive"')
        cell = notebook.submit('%dist_init --slurm "-N 1"')
        notebook.until(lambda: "is pending" in cell.text)
        local = notebook.descendants()
        notebook.process.kill()
        nothing_left()
        wait_until(lambda: not any(map(is_running, local)))


def test_inside_an_allocation_its_nodes_and_gpus_are_used_and_it_is_kept(lab, slurm, slurm_env, nothing_left, tmp_path):
    prolog = tmp_path / "prolog"
    prolog.write_text("#!/bin/sh\necho export FROM_PROLOG=1")
    prolog.chmod(0o755)
    with someone_elses_job(slurm, "-N 2 --gpus 3 --ntasks 6") as job:
        # What a notebook that srun started would inherit.
        step = {"SLURM_NTASKS": "6", "SLURM_GPUS": "3", "SLURM_CPU_BIND": "mask_cpu:0xF0", "CUDA_VISIBLE_DEVICES": "7"}
        with lab.notebook(tmp_path, SLURM_JOB_ID=job, SLURM_NETWORK="single_node_vni", **step, **slurm_env) as notebook:
            notebook.run(f"%dist_init --slurm -n 2 --srun --task-prolog={prolog}")
            notebook.run(ALL_REDUCE + "import os")
            assert sorted(pulled(notebook, "os.environ['CUDA_VISIBLE_DEVICES']")) == ["0", "0,1"]
            assert pulled(notebook, "os.environ['SLURM_NETWORK']") == ["single_node_vni"] * 2
            assert pulled(notebook, "os.environ['FROM_PROLOG']") == ["1", "1"]
            notebook.run("%dist_shutdown")
        lab.await_nothing_left()
        assert slurm("squeue -h -o %i,%T") == f"{job},RUNNING"
    nothing_left()


@pytest.mark.parametrize(
    "request_",
    ["-w gpu1 : -w gpu2", "-N 1 --exclusive --array 0-1"],
    ids=["component of a heterogeneous job", "task of an array"],
)
def test_a_job_is_told_from_its_siblings(slurm, nothing_left, request_):
    job = slurm(f"sbatch --parsable -o /dev/null {request_} --wrap 'sleep 600'")
    try:
        wait_until(lambda: slurm("squeue -h -o %T").split() == ["RUNNING"] * 2)
        (node,) = (line.split()[1] for line in slurm("squeue -h -o '%A %N'").splitlines() if line.split()[0] == job)
        code = "from nbdist._launch.slurm import Allocation; print(*(n.name for n in Allocation([], print).nodes()))"
        assert slurm(f"SLURM_JOB_ID={job} {shlex.join([sys.executable, '-c', code])}") == node
    finally:
        slurm(f"scancel {job}")
    nothing_left()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--slurm", "this notebook runs in no Slurm allocation"),
        ('--slurm "-p nowhere"', "invalid partition"),
        ('--slurm "-N 1 --no-shell"', "one plain salloc job"),
        ('--slurm "-N 1" --srun --no-such-option', "unrecognized option '--no-such-option'"),
        ('--slurm "-N 1" --python /no/python', "the interpreter was not found on gpu1"),
    ],
)
def test_requests_that_cannot_be_met(login, nothing_left, options, words):
    cell = login.attempt(f"%dist_init {options}")
    assert cell.status == "error" and words in cell.text
    nothing_left()
