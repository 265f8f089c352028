"""The pieces between the kernel and a host, each on its own."""

import socket
import subprocess
import sys

import pytest

from nbdist._launch.launchers import remote_command
from nbdist._launch.lifeline import Lifeline
from nbdist._launch.options import Options
from nbdist._launch.tether import tethered
from support import PATIENCE, wait_until


@pytest.mark.parametrize(("python", "found"), [(None, "bin/python3"), ("~/my env", "my env")])
def test_a_host_finds_its_interpreter(tmp_path, monkeypatch, python, found):
    (tmp_path / "bin").mkdir()
    (tmp_path / found).write_text('#!/bin/sh\necho "$0"')
    (tmp_path / found).chmod(0o755)
    monkeypatch.setattr(sys, "executable", "/only/on/the/notebooks/machine")
    command = remote_command("gpu1", Options(hosts="gpu1", python=python))
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
    assert subprocess.run(command, env=env, capture_output=True, text=True).stdout == f"{tmp_path / found}\n"
    assert set("".join(command)).isdisjoint("\n\\!")


def test_the_tether_passes_the_status_on_and_ends_a_command_that_will_not_go():
    with subprocess.Popen(tethered(["sh", "-c", "exit 7"], 0), stdin=subprocess.PIPE) as process:
        assert process.wait(PATIENCE) == 7
    stubborn = tethered(["sh", "-c", "trap '' TERM; echo; sleep 600"], 0)
    with subprocess.Popen(stubborn, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.communicate(timeout=PATIENCE)
    assert process.returncode == 137


def test_a_lifeline_takes_only_the_caller_that_has_the_token():
    lifeline = Lifeline("127.0.0.1", 60)
    endpoint = lifeline.invitation.endpoint
    place = endpoint.address, endpoint.port
    with socket.create_connection(place) as stranger, socket.create_connection(place) as host:
        stranger.sendall(b"x" * len(endpoint.token))
        host.sendall(endpoint.token.encode())
        wait_until(lifeline.accept)
        stranger.close()
        assert lifeline.ending() == ""
    assert wait_until(lifeline.ending) == "closed"
    lifeline.close()
