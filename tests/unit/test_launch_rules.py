"""What is concluded from ssh's last words, from Slurm's variables, and from the hosts' versions and interfaces."""

import pytest

from nbdist._launch import routes, slurm, ssh, versions


@pytest.fixture
def gpu1(monkeypatch):
    monkeypatch.setattr(ssh.shutil, "which", lambda name: name)
    return ssh.Ssh.from_config("gpu1", None)


@pytest.mark.parametrize(
    ("status", "output", "summary", "was_refused"),
    [
        (255, "REMOTE HOST IDENTIFICATION HAS CHANGED!\nHost key verification failed.", "has changed", True),
        (255, "Host key verification failed.", "not known yet", True),
        (255, "me@gpu1: Permission denied (publickey).", "refused the ssh key", True),
        (255, "ssh: Could not resolve hostname gpu1", "is unknown", False),
        (255, "ssh: connect to host gpu1 port 22: Connection refused", "refused the ssh connection", False),
        (255, "ssh: connect to host gpu1 port 22: Connection timed out", "cannot be reached", False),
        (255, "Bad owner or permissions on config", "rejected its configuration", False),
        (255, "", "connection to gpu1 ended", False),
        (1, "OSError: Connection refused", "exited with status 1", False),
    ],
)
def test_ssh_is_blamed_only_for_its_own_failures(gpu1, status, output, summary, was_refused):
    loss = gpu1.describe_end(status, output)
    assert summary in loss.summary and gpu1.was_refused(loss) == was_refused


@pytest.mark.parametrize(
    ("name", "is_in_a_job", "is_passed_on"),
    [
        ("SLURM_CONF", True, True),
        ("SLURM_NTASKS", True, False),
        ("SRUN_CPUS_PER_TASK", True, False),
        ("CUDA_VISIBLE_DEVICES", True, False),
        ("CUDA_VISIBLE_DEVICES", False, True),
        ("MY_SLURM_NOTE", True, True),
    ],
)
def test_a_step_inherits_the_sites_settings_and_not_the_enclosing_jobs(monkeypatch, name, is_in_a_job, is_passed_on):
    monkeypatch.setenv(name, "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    if not is_in_a_job:
        monkeypatch.delenv("SLURM_JOB_ID")
    assert (name in slurm.outside_any_job()) == is_passed_on


@pytest.mark.parametrize(
    ("python", "torch", "notebook", "misfit", "remarks"),
    [
        ("3.11.9", "2.13.0+cpu", "3.11.2", None, 0),
        ("3.11.0", "2.13.0+cu130", "3.11.0", None, 1),
        ("3.11.0", "2.13.0+cpu", "3.12.0", None, 1),
        ("3.12.0", "2.13.0+cpu", "3.11.0", "Python", 0),
        ("3.11.0", "2.13.1+cpu", "3.11.0", "torch", 1),
    ],
)
def test_only_versions_that_cannot_work_together_stop_a_start(python, torch, notebook, misfit, remarks):
    hosts = {"a": {"python": "3.11.0", "torch": "2.13.0+cpu"}, "b": {"python": python, "torch": torch}}
    loss = versions.find_misfit(hosts)
    assert loss.summary.startswith(f"b has {misfit}") if misfit else loss is None
    assert len(versions.remarks(hosts, notebook)) == remarks


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [("", "eth0 eth1 ib0"), ("eth", "eth0 eth1"), ("=eth,ib0", "ib0"), ("^eth", "ib0"), ("^=eth0", "eth1 ib0")],
)
def test_nccl_socket_ifname_is_read_as_nccl_reads_it(setting, allowed):
    assert [name for name in ("eth0", "eth1", "ib0") if routes.nccl_allows(setting, name)] == allowed.split()
