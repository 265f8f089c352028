"""Receives from any source are compared with their messages, however many are pending."""

import pytest

from support.faults import PRELUDE, failure_of

SEND = "if rank: [dist.send(each, 0) for each in {}]\n"
RECEIVE = "if rank == 0:\n    works = [dist.irecv(each) for each in {}]\n    [work.wait() for work in {}]\n"


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(PRELUDE)
    return session


@pytest.mark.parametrize("order", ["works", "works[::-1]"])
@pytest.mark.parametrize("wrong", ["ones(2).int()", "ones(1)"])
def test_a_wrong_message_among_like_ones_is_a_mismatch(session, wrong, order):
    sends = SEND.format(f"[ones(2), {wrong} if rank == 2 else ones(2), ones(2)]")
    report = failure_of(session, sends + RECEIVE.format("[ones(2) for _ in range(6)]", order)).report
    assert (report.kind, report.blame) == ("mismatch", [0, 2])


def test_unlike_messages_are_compared_if_they_are_waited_for_in_order(session):
    cell = SEND.format("[ones(2).int(), ones(3)] * (rank == 1)") + RECEIVE.format("(ones(2).int(), ones(4))", "works")
    assert failure_of(session, cell).report.kind == "mismatch"


def test_no_order_of_posting_and_waiting_gives_a_false_alarm(session):
    session.run("""
import random
for seed in range(150):
    chance = random.Random(seed)
    messages = [(chance.randrange(2), chance.choice([2, 2, 2, 3])) for _ in range(chance.randrange(1, 7))]
    if rank == 1:
        for work in [dist.isend(ones(size), 0, tag=tag) for tag, size in messages]:
            work.wait()
    elif rank == 0:
        buffers, pending = [torch.zeros(size) for _, size in messages], []
        for buffer, (tag, _) in zip(buffers, messages):
            pending.append(dist.irecv(buffer, tag=tag))
            while pending and chance.random() < 0.3:
                pending.pop(chance.randrange(len(pending))).wait()
        for work in chance.sample(pending, len(pending)) if seed % 2 else pending:
            work.wait()
        assert all(buffer.all() for buffer in buffers)
""")
