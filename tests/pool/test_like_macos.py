"""What differs on macOS, imitated from its sources on whatever system runs the tests."""

import subprocess
import sys

import pytest

import nbdist
from nbdist._launch import tether
from support import PATIENCE, wait_until
from support.faults import PRELUDE, assert_works, failure_of

# XNU's poll() gives each descriptor one shot, which data uses up even if the caller asked only for POLLHUP.
FORGETFUL_POLL = """
import pathlib, runpy, select, sys, psutil, subprocess, nbdist._host.supervisor
native_poll = select.poll

class Poll:
    def __init__(self):
        self.watched = {}

    def register(self, descriptor, events):
        self.watched[descriptor] = events

    def poll(self, milliseconds=None):
        first, rest = native_poll(), native_poll()
        for descriptor, events in self.watched.items():
            first.register(descriptor, events | select.POLLIN)
            if descriptor != 0:
                rest.register(descriptor, events)
        if (ready := first.poll(milliseconds)) != [(0, select.POLLIN)]:
            return ready
        pathlib.Path("forgotten").touch()
        return rest.poll(milliseconds)

nbdist._host.supervisor.Supervisor.run = lambda self: select.select([], [], [])
select.poll, sys.platform = Poll, "darwin"
"""


@pytest.mark.parametrize(
    "program",
    [
        f"runpy.run_path({tether.__file__!r})['main'](0, ['sleep', '600'])",
        "nbdist._host.supervisor.Link = lambda sealed: type('', (), dict(tell=0, close=0, commands=1, events=2))\n"
        "from nbdist._host.keeper import main; main()",
    ],
    ids=["tether", "keeper"],
)
def test_a_hang_up_that_follows_data_is_noticed(tmp_path, program):
    command = [sys.executable, "-c", FORGETFUL_POLL + program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=tmp_path) as process:
        process.stdin.write(b"a command")
        process.stdin.flush()
        wait_until((tmp_path / "forgotten").exists)
        process.stdin.close()
        try:
            assert process.wait(PATIENCE) in (0, 143)
        finally:
            process.terminate()


def test_ranks_are_freed_although_gloo_frees_nobody(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "os.register_at_fork(before=lambda: (m := sys.modules.get('nbdist._guard.backends.transports')) "
        "and setattr(m.Gloo, 'can_sever', False))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with nbdist.start(3, quiet=True, start_method="fork", env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run(f"{PRELUDE}\nfrom nbdist._guard.backends.transports import Gloo\nassert not Gloo.can_sever")
        for cell in (
            "if rank != last: dist.all_reduce(ones(1))",
            "if rank == 0: dist.recv(ones(1), last)",
            "assert rank != last\nwork = dist.barrier(async_op=True)\nwhile not work.is_completed(): time.sleep(0.01)",
        ):
            assert failure_of(session, cell).report.blame == [2]
            assert_works(session)
