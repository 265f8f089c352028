"""A request that the coordinator, a supervisor or a rank does not know is an error for whoever has sent it."""

import sys

import pytest

import nbdist
from nbdist._launch.launchers import LocalLauncher
from nbdist._protocol import hosts
from nbdist._protocol.requests import Refusal
from support import PATIENCE, wait_until


def test_the_asker_gets_the_error_and_the_pool_goes_on(pool):
    session = pool(2)
    with pytest.raises(nbdist.OptionError, match="does not know the request Measure"):
        session._connection.ask(hosts.Measure())
    reply = session.ask_ranks(hosts.Measure(), 1, PATIENCE)[1]
    assert isinstance(reply, Refusal) and "does not know the request Measure" in reply.message
    assert session.pull("rank") == [0, 1]


def test_a_supervisor_refuses_an_unknown_command():
    events = []
    launcher = LocalLauncher("localhost", sys.executable, {})
    launcher.start(events.append)
    try:
        launcher.send(hosts.Beat())
        (refusal,) = wait_until(lambda: [event for event in events if isinstance(event, hosts.CommandRefused)])
        assert "does not know the request Beat" in refusal.reason
    finally:
        launcher.stop()
        launcher.join()
