"""Builds what the diagnosis reads, for table tests: operations, and ranks in each state."""

from nbdist._diagnosis import RankView
from nbdist._protocol.facts import Death, Failure, Frame, Op, Snapshot, message_channel
from nbdist._protocol.state import State


def line(number, source=""):
    return Frame("In[1]", number, "<module>", source)


def collective(name="all_reduce", size=2, channel="world", seq=1, **fields):
    """A blocking collective in which a thread has waited for long."""
    usual = {"members": tuple(range(size)), "waiter": 1, "waited": 10.0, "must_match": True}
    return Op(name, channel, seq, **{**usual, **fields})


def send(rank, to, tag=0, **fields):
    usual = {"channel": message_channel("world", rank, to, tag), "members": (rank, to), "peer": to, "tag": tag}
    return collective("send", **{**usual, **fields})


def recv(rank, source, tag=0, **fields):
    channel = message_channel("world", source, rank, tag)
    usual = {"channel": channel, "members": (source, rank), "peer": source, "tag": tag}
    return collective("recv", **{**usual, **fields})


def view(rank, status, snapshot=None, **fields):
    return RankView(rank, State(status), snapshot, **fields)


def waiting(rank, *ops, **snapshot):
    posted = {op.channel: op.seq for op in ops if not op.refused}
    return view(rank, "running", Snapshot(rank, 1, **{"posted": posted, "pending": ops, **snapshot}))


def busy(rank, **snapshot):
    return view(rank, "running", Snapshot(rank, 1, free=True, **snapshot))


def stopped(rank):
    return view(rank, "running", stopped=True)


def finished(rank, **snapshot):
    return view(rank, "finished", Snapshot(rank, 1, **snapshot))


def idle(rank, **snapshot):
    return view(rank, "idle", Snapshot(rank, 0, **snapshot))


def exited(rank):
    return view(rank, "finished", Snapshot(rank, 1), has_exited=True)


def failed(rank, failure="boom", **snapshot):
    """`failure` may be just the message of a RuntimeError."""
    if isinstance(failure, str):
        failure = Failure("RuntimeError", failure)
    return view(rank, "failed", Snapshot(rank, 1, **snapshot), failure=failure)


def dead(rank, how="was killed by SIGKILL", **death):
    return view(rank, "dead", death=Death(how, **death))
