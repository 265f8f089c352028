"""A rank's record of its operations, and what is said of those that a release cuts short."""

import types
import weakref

import pytest
import torch

from nbdist._guard import aborted_results, channels
from nbdist._guard.backends.nccl.launches import Communicator, Launch
from nbdist._guard.backends.transports import OTHER, TRANSPORTS
from nbdist._guard.channels import Channel, Channels
from nbdist._guard.journal import MAX_PENDING, Journal
from nbdist._guard.records import DestroyedGroup, Record
from nbdist._protocol import facts

ASKS_NOTHING = types.SimpleNamespace(channels=(), refused=())


class Work:
    def __init__(self, done=False):
        self.done = done

    def is_completed(self):
        return self.done


class Rank:
    """A journal with one channel."""

    def __init__(self, size=3, rank=0):
        self.journal = Journal()
        self.channel = self.journal.channels.add(Channel("world", tuple(range(size)), None, 0), for_messages=False)
        self.group = DestroyedGroup(rank, "", has_nccl=False)

    def post(self, name="all_reduce", work=None, **fields):
        record = self.journal.post(Record(name, self.channel))
        vars(record).update({"transport": OTHER, "group": self.group, **fields})
        if work:
            self.journal.attach(record, work)
        return record

    def evidence(self):
        posted, pending, _ = self.journal.evidence(0, ASKS_NOTHING)
        return posted["world"], [op.seq for op in pending]


@pytest.mark.parametrize(
    ("second", "posted", "pending"),
    [
        ({"work": Work()}, 2, [1, 2]),
        ({"work": Work(done=True)}, 2, [1]),
        ({"refused": True}, 1, [1, 2]),
        ({"abandoned": True}, 1, [1, 2]),
    ],
)
def test_peers_can_rely_only_on_what_has_reached_the_backend(second, posted, pending):
    rank = Rank()
    rank.post(work=Work())
    rank.post(**second)
    assert rank.evidence() == (posted, pending)


@pytest.mark.parametrize(
    ("frees_number", "is_overtaken", "is_freed", "posted", "next_seq"),
    [(True, False, True, 0, 1), (False, False, False, 0, 2), (True, True, False, 2, 3)],
)
def test_a_rejected_operation(frees_number, is_overtaken, is_freed, posted, next_seq):
    rank = Rank()
    record = rank.post()
    if is_overtaken:
        rank.post()
    assert rank.journal.void(record, frees_number) == is_freed
    assert (rank.evidence()[0], rank.journal.ends_in_void) == (posted, not is_overtaken)
    assert rank.post().seq == next_seq


@pytest.mark.parametrize(("may_complete_early", "settled"), [(False, 300), (True, 44)])
def test_a_completed_operation_settles_those_before_it(may_complete_early, settled):
    rank = Rank()
    rank.channel.count = 299
    rank.journal.complete(rank.post(may_complete_early=may_complete_early))
    assert rank.channel.settled_through == settled


@pytest.mark.parametrize(("waiter", "is_retired"), [(None, True), (7, False)])
def test_the_next_operation_retires_a_completed_one_that_nobody_waits_for(waiter, is_retired):
    rank = Rank()
    first = rank.post(work=Work(done=True), waiter=waiter, written=[torch.ones(1)])
    rank.post()
    assert (first not in rank.journal.pending, not first.written) == (is_retired, is_retired)


def test_only_operations_whose_work_is_held_outlast_the_limit():
    rank = Rank()
    work = Work()
    held = rank.post(work=work)
    forgotten = rank.post(work=Work())
    for _ in range(MAX_PENDING):
        rank.post(work=Work())
    assert held in rank.journal.pending and forgotten not in rank.journal.pending
    assert len(rank.journal.pending) < MAX_PENDING


@pytest.mark.parametrize(
    ("name", "me", "fields", "needs"),
    [
        ("all_reduce", 0, {}, None),
        ("all_reduce", 0, {"timed": True}, ()),
        ("monitored_barrier", 0, {"timed": True}, ()),
        ("monitored_barrier", 2, {"timed": True}, (0,)),
        ("gather", 2, {"root": 1}, (1,)),
        ("gather", 1, {"root": 1}, None),
        ("broadcast", 1, {"root": 0}, (0, 1, 3)),
        ("broadcast", 2, {"root": 0}, (0, 2)),
    ],
)
def test_whom_an_operation_on_gloo_needs(name, me, fields, needs):
    found = Rank(size=4, rank=me).post(name, transport=TRANSPORTS["gloo"], **fields).as_op().needs
    assert (found and tuple(sorted(found))) == needs


@pytest.mark.parametrize(
    ("count", "asked", "has_overflowed", "reported"),
    [
        (2, ["unused"], False, {"0": 1, "1": 1}),
        (3, [], False, {"0": 1, "1": 1}),
        (3, ["2", "unused"], False, {"0": 1, "1": 1, "2": 1, "unused": 0}),
        (3, ["2", "unused"], True, {"0": 1, "1": 1, "2": 1}),
    ],
)
def test_many_channels_are_reported_only_on_request(monkeypatch, count, asked, has_overflowed, reported):
    monkeypatch.setattr(channels, "_MAX_REPORTED_FOR_MESSAGES", 2)
    known = Channels()
    known.has_overflowed = has_overflowed
    for number in range(count):
        known.add(Channel(str(number), (0, 1), None, 0), for_messages=True).count = 1
    assert known.counts(asked) == reported


def test_a_retired_channel_is_reported_for_a_while(monkeypatch):
    monkeypatch.setattr(channels, "_MAX_REPORTED_AFTER_USE", 1)
    known = Channels()
    for name in ("old", "new"):
        known.add(Channel(name, (0, 1), None, 0), for_messages=False)
        known.retire(name)
    assert (list(known.counts([])), list(known.counts(["old"]))) == (["new"], ["new", "old"])


def guard_with(*unfinished):
    gpu = types.SimpleNamespace(graphs_reset=0)
    return types.SimpleNamespace(unfinished=unfinished, outcomes=weakref.WeakKeyDictionary(), gpu=gpu, recording=True)


def assert_say(sentences, parts):
    assert len(sentences) == len(parts), sentences
    assert all(part in sentence for part, sentence in zip(parts, sentences, strict=True)), sentences


@pytest.mark.parametrize(
    ("size", "fields", "said"),
    [
        (3, {"must_match": True}, ["`total` may be partly reduced"]),
        (2, {"must_match": True}, []),
        (3, {"must_match": True, "refused": True}, []),
        (3, {"issuer": facts.FSDP}, []),
        (3, {}, ["dropped before it completed"]),
        (3, {"polled": False}, ["dropped before it was waited for"]),
    ],
)
def test_what_a_release_has_spoiled_on_the_host(size, fields, said):
    total = torch.ones(1)
    work = Work()
    guard = guard_with(Rank(size).post(work=work, written=[total], **fields))
    assert_say(aborted_results.on_the_host(guard, {"total": total}), said)
    assert guard.outcomes[work] is False


def test_a_tensor_that_was_backed_up_is_put_back():
    total = torch.full((1,), 5.0)
    guard = guard_with(Rank().post(written=[total], backup=torch.ones(1), must_match=True))
    assert (aborted_results.on_the_host(guard, {}), total.item()) == ([], 1)


def test_many_dropped_operations_share_a_sentence():
    rank = Rank()
    guard = guard_with(*(rank.post() for _ in range(4)))
    assert_say(aborted_results.on_the_host(guard, {}), ["So were 3 more."])


@pytest.mark.parametrize(
    ("issuer", "fields", "said"),
    [
        ("", {"awaited_at": 1.0}, ["its result is invalid", "wrong values in `parts`"]),
        ("", {}, ["dropped before it completed", "wrong values in `parts`"]),
        (facts.FSDP, {}, ["wrong values in `parts`"]),
        (facts.DDP_GRADIENTS, {"awaited_at": 1.0, "stepped_past": True}, ["gradients", "optimizer step", "`parts`"]),
    ],
)
def test_what_an_abort_has_spoiled_on_the_gpu(issuer, fields, said):
    output = torch.ones(2)
    launch = Launch([Rank().post(written=[output], issuer=issuer)], Communicator(), {})
    vars(launch).update(fields)
    namespace = {"parts": [output[:1]], "_hidden": output, "other": torch.ones(2)}
    assert_say(aborted_results.on_the_gpu(guard_with(), [launch], set(), namespace), said)
