import contextlib

import pytest

from clusters.lab import Lab
from clusters.servers import start_slurm, start_sshd


@pytest.fixture(scope="package")
def lab():
    with contextlib.ExitStack() as stack:
        yield Lab(stack)


@pytest.fixture(scope="package")
def ssh_config(lab):
    return start_sshd(lab)


@pytest.fixture(scope="package")
def slurm_env(lab):
    return start_slurm(lab)


@pytest.fixture(scope="module")
def login(lab, tmp_path_factory):
    """A kernel on the login host, shared by a module's tests."""
    with lab.notebook(tmp_path_factory.mktemp("login")) as notebook:
        yield notebook
    lab.await_nothing_left()
