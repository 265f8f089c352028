"""A start that cannot succeed names the host, the cause and the fix, and leaves nothing running anywhere."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest

from clusters.lab import ADDRESSES, ALL_REDUCE, DECOY, pulled
from nbdist import __version__


@pytest.fixture
def refused(lab, login, ssh_config):
    def start(options):
        cell = login.attempt(f"%dist_init --ssh-config {ssh_config} {options}")
        assert cell.status == "error"
        assert login.descendants() == []
        lab.await_nothing_left()
        return " ".join(cell.text.split())

    return start


@pytest.fixture
def python_that(tmp_path):
    """An interpreter that runs this code first."""

    def make(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        python = tmp_path / "my python"
        python.write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {shlex.quote(sys.executable)} "$@"\n')
        python.chmod(0o755)
        return shlex.quote(f"gpu2={python}")

    return make


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("wrong-key", ["wrong-key refused the ssh key", "ssh-copy-id"]),
        ("stranger", ["the host key of stranger is not known", "stranger` once in a terminal"]),
        ("no-sshd", ["no-sshd refused the ssh connection", "sshd runs"]),
        ("nowhere.invalid", ["the name nowhere.invalid is unknown"]),
    ],
)
def test_what_ssh_refuses(refused, host, words):
    text = refused(f"--hosts gpu1,{host}")
    assert all(word in text for word in words), text


def test_an_unreachable_host(lab, refused):
    with lab.outage("gpu2"):
        assert "gpu2 cannot be reached by ssh" in refused("--hosts gpu2 --start-timeout 6")


def test_a_missing_interpreter_and_a_path_that_stays_text(lab, refused, tmp_path):
    path = f"/no/python; touch {tmp_path}/a `touch {tmp_path}/b` ' \""
    assert "the interpreter was not found on gpu2" in refused(
        f"--hosts gpu1,gpu2 --python {shlex.quote(f'gpu2={path}')}"
    )
    assert list(tmp_path.iterdir()) == []


def test_an_interpreter_that_lacks_its_library(refused, tmp_path):
    """As a Python from an environment module does, outside that module."""
    program = Path(shutil.which("true")).read_bytes()
    (tmp_path / "python").write_bytes(program.replace(b"libc.so.6\0", b"libX.so.6\0"))
    (tmp_path / "python").chmod(0o755)
    text = refused(f"--hosts gpu2 --python {tmp_path}/python")
    assert "the Python on gpu2 cannot load libX.so.6" in text and "--env LD_LIBRARY_PATH" in text


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (
            "import sys; sys.path[:] = [p for p in sys.path if 'lib/python' in p and 'site-' not in p]",
            "gpu2 lacks the package nbdist",
        ),
        ("import sys; sys.modules['torch'] = None", "gpu2 lacks the package torch"),
        ("import nbdist; nbdist.__version__ = '0.0.1'", f"gpu2 has nbdist 0.0.1, but this notebook has {__version__}"),
        ("import runpy; runpy.run_path = lambda _: {'__version__': '2.0.1'}", "gpu2 has torch 2.0.1, but gpu1 has 2."),
    ],
    ids=["no nbdist", "no torch", "other nbdist", "other torch"],
)
def test_software_that_does_not_fit(refused, python_that, code, words):
    text = refused(f"--hosts gpu1,gpu2 --python {python_that(code)}")
    assert words in text and "--python gpu2=PATH" in text


@pytest.mark.parametrize(
    ("blocked", "words"),
    [("login", "gpu1 cannot connect to the notebook's machine (login)"), ("gpu2", "gpu1 cannot connect to gpu2")],
)
def test_a_blocked_port(lab, refused, blocked, words):
    with lab.firewall(blocked, f"iifname gpu1 oifname {blocked} tcp flags == syn"):
        text = refused("--hosts gpu1,gpu2 --coordinator notebook")
    assert words in text and f"{ADDRESSES[blocked]} (data0): no answer" in text and "Allow TCP" in text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--env GLOO_SOCKET_IFNAME=ib0", "GLOO_SOCKET_IFNAME is ib0, but gpu1 has no such interface"),
        ("--env GLOO_SOCKET_IFNAME=adecoy0", "Only that address was tried, because of GLOO_SOCKET_IFNAME"),
        (f"-a {DECOY}", "Only that address was tried, because of -a"),
        ("-a 10.77.0.99", "-a 10.77.0.99 is no address of the coordinator's machine"),
    ],
)
def test_a_choice_of_network_is_respected_even_when_wrong(refused, options, words):
    assert words in refused(f"--hosts gpu1,gpu2 {options}")


def test_the_notebooks_choice_of_network_applies_to_the_hosts(login, refused):
    login.run("%env GLOO_SOCKET_IFNAME=adecoy0")
    try:
        assert "because of GLOO_SOCKET_IFNAME" in refused("--hosts gpu1,gpu2")
    finally:
        login.run("import os; del os.environ['GLOO_SOCKET_IFNAME']")


def test_the_stop_button(lab, login, ssh_config, python_that):
    python = python_that("import select; p = select.poll(); p.register(0, select.POLLHUP); p.poll()")
    line = f"%dist_init --ssh-config {ssh_config} --hosts gpu1,gpu2 --python {python}"
    cell = login.attempt(line, stop_when=lambda _: any(lab.scratch("gpu1").glob("nbdist-*")))
    assert "KeyboardInterrupt" in cell.text and login.descendants() == []
    lab.await_nothing_left()


def test_an_open_control_master_spares_the_login(lab, login, ssh_config):
    """As where each login needs a second factor."""
    config = lab.folder / "shared_config"
    config.write_text(f"ControlPath {lab.folder}/master\n{ssh_config.read_text()}")
    lab.login.run(f"ssh -F {config} -MNf -oServerAliveCountMax=600 gpu2 >/dev/null 2>&1")
    try:
        login.run(f"%dist_init --ssh-config {config} --hosts wrong-key:1")
        assert pulled(login, "__import__('os').uname().nodename") == ["gpu2"]
        login.run("%dist_shutdown")
    finally:
        lab.login.run(f"ssh -F {config} -O exit gpu2")


def test_the_notebooks_own_machine_can_hold_ranks_too(login, ssh_config):
    options = "-a localhost --env NCCL_SOCKET_IFNAME=^docker"
    text = login.run(f"%dist_init --ssh-config {ssh_config} --hosts login,gpu1 -n 3 {options}").text
    assert "-a localhost was ignored" in text
    login.run(ALL_REDUCE + "import os")
    found = pulled(login, "os.uname().nodename, os.environ['NCCL_SOCKET_IFNAME']")
    assert found == [("login", "^docker"), ("login", "^docker"), ("gpu1", "^docker")]
    login.run("%dist_shutdown")
