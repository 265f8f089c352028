"""What tells the user where a job is: `nbdist ps`, and a leader that waits."""

import os
import socket
import subprocess
import sys

import pytest

from nbdist._launch import registry
from nbdist._launch.nodes.rendezvous import Rendezvous
from nbdist._tools import ps


def test_ps_names_what_runs_on_other_machines(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    registry.claim_for_a_job(registry.KeptPool("", "socket", 7, hostname="far1"))
    registry.claim(registry.KeptPool("exp1", "socket", 8, hostname="far2"))
    registry.claim(registry.KeptPool("over", "socket", 9, hostname="far2", why_ended="it was idle"))
    ps.show([], as_json=False)
    assert capsys.readouterr().out.splitlines()[-2:] == ["  exp1 on far2", "  job-7 on far1"]


@pytest.mark.parametrize(
    ("is_here", "number", "expected"),
    [
        (True, 0, "gpu1:29500"),
        (False, None, "gpu1:29500"),
        (False, 0, f"{socket.gethostname()}:29500, but the others call gpu1, which is not this machine"),
    ],
)
def test_a_leader_says_where_it_really_waits(monkeypatch, is_here, number, expected):
    monkeypatch.setattr(Rendezvous, "names_this_machine", lambda self: is_here)
    place = Rendezvous("gpu1", 29500, "none", 2, number).describe_place_of_waiting()
    assert place.partition(". ")[0] == expected


def test_a_reader_that_has_gone_brings_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        done = subprocess.run([sys.executable, "-m", "nbdist", "ps"], stdout=stdout, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
