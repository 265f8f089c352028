"""`nbdist run` on two hosts, through a real sshd and a real Slurm."""

import pytest

from support.scripts import NBDIST, launch, write


@pytest.mark.parametrize("way", ["ssh", "slurm"])
def test_one_command_runs_a_script_on_every_host(lab, request, tmp_path, way):
    write(
        tmp_path,
        """
        import socket
        dist.init_process_group("gloo")
        print(socket.gethostname(), *(os.environ[name] for name in ("LOCAL_RANK", "GROUP_RANK", "OMP_NUM_THREADS")))
        dist.barrier()
        if rank < 3:
            dist.barrier()
        """,
    )
    env = {"TMPDIR": str(lab.scratch("login")), "OMP_NUM_THREADS": None}
    if way == "ssh":
        where = ("--hosts", "gpu1,gpu2", "--nnodes", "2", "--ssh-config", str(request.getfixturevalue("ssh_config")))
    else:
        where, env = ("--slurm", "-N 2"), env | request.getfixturevalue("slurm_env")
    shown = ("--tee", "1", "--local-ranks-filter", "1", "--log-dir", "logs")
    inside = lab.login.inside("env", "-C", tmp_path, *NBDIST)
    job = launch(tmp_path, *where, "--nproc-per-node", "2", *shown, "job.py", launcher=inside, env=env)
    assert sorted(job.stdout.decode().splitlines()) == ["[default1]:gpu1 1 0 1", "[default3]:gpu2 1 1 1"], job.stderr
    assert job.returncode == 1
    assert "ranks 0-2 wait in barrier #2 for rank 3, which has finished the script" in job.stderr
    lab.await_nothing_left()
