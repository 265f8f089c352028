"""The ledgers, without ranks. Those of several hosts have a store in memory."""

import collections
import itertools
import random

import pytest
import torch.distributed as dist

from nbdist._guard.channels import Channel
from nbdist._guard.ledgers import prediction_logs, shared_memory, store
from nbdist._guard.ledgers.choosing import Ledgers
from nbdist._guard.ledgers.inquiries import answer_next
from nbdist._guard.ledgers.prediction_logs import HostLogs
from nbdist._guard.ledgers.predictor import Outcome, Predictor
from nbdist._guard.signatures import digest
from nbdist._protocol.hosts import RankPlan
from support import share_of


def channel_named(name):
    return Channel(name, (), None, 0)


CHANNEL = channel_named("a channel")
PATTERNS = {
    "one operation": "a",
    "DDP's equal buckets": "aaaaaaaaab",
    "FSDP": "abcdefghijklLkKjJiIhHgGfFeEdDcCbBaA",
    "tensor parallelism, with a log every ten steps": ("ab" * 24 + "c") * 10 + "d",
}


class Counted:
    """A store that counts the requests to it."""

    def __init__(self, store, counts):
        self._store, self._counts = store, counts

    def __getattr__(self, name):
        if name == "underlying_store":
            return self
        self._counts[name] += 1
        return getattr(self._store, name)


class Cluster:
    def __init__(self, folder, hosts):
        self.requests = collections.Counter()
        self._store, self._ranks, self._logs = dist.HashStore(), [], {}
        for rank, host in enumerate(hosts):
            plan = RankPlan(rank, hosts[:rank].count(host), hosts, "cpu", "gloo", {})
            (scratch := folder / str(host)).mkdir(exist_ok=True)
            self._ranks.append(Ledgers(plan, scratch, Counted(self._store, self.requests), self._serve))
            self._logs[host] = HostLogs(scratch, plan.neighbours)

    def ledgers(self):
        """Each rank's, for a new channel."""
        return [each.for_channel(range(len(self._ranks))) for each in self._ranks]

    def keys(self):
        return self._store.num_keys()

    def _serve(self):
        """The hosts answer whenever a rank waits for them."""
        for host, logs in self._logs.items():
            while self._store.queue_len(f"nbdist/inquiries/{host}"):
                answer_next(self._store, host, logs)


@pytest.fixture
def cluster(tmp_path):
    return lambda *hosts: Cluster(tmp_path, hosts)


def post(ledgers, operations, after=0, channel=CHANNEL):
    for seq, name in enumerate(operations, after + 1):
        assert all(ledger.agree(channel, seq, digest(name)) for ledger in ledgers)
    return after + len(operations)


@pytest.mark.parametrize("pattern", PATTERNS.values(), ids=PATTERNS)
def test_a_repeating_pattern_is_predicted_for_good_despite_a_misleading_past(pattern):
    predictor, warm_up = Predictor(), "xyaxb" + pattern * 3 + pattern[:5] * 5
    operations = itertools.chain(warm_up, itertools.islice(itertools.cycle(pattern), 40_000))
    outcomes = [predictor.enter(seq, digest(name)) for seq, name in enumerate(operations, 1)]
    assert set(outcomes[len(warm_up) + 4 * len(pattern) + 8 :]) == {Outcome.PREDICTED}


def test_operations_that_follow_no_pattern_are_seldom_mispredicted():
    predictor, chance = Predictor(), random.Random(0)
    outcomes = [predictor.enter(seq, digest(chance.randrange(3))) for seq in range(1, 3001)]
    assert outcomes.count(Outcome.DEVIATES) < 60


@pytest.mark.parametrize("numbers", [(12,), (9,), (11, 13), (12, 11)])
def test_after_a_gap_in_its_history_a_rank_trusts_no_prediction(numbers):
    predictor = Predictor()
    assert [predictor.enter(seq, 5) for seq in range(1, 11)][-1] is Outcome.PREDICTED
    for seq in numbers:
        predictor.enter(seq, 5)
    assert {predictor.enter(seq, 5) for seq in range(numbers[-1] + 1, 40)} == {Outcome.DEVIATES}


def test_a_steady_step_sends_nothing_to_the_store(cluster):
    ledgers = (hosts := cluster(0, 0, 1, 1)).ledgers()
    seq = post(ledgers, PATTERNS["FSDP"] * 2)
    assert hosts.requests
    hosts.requests.clear()
    post(ledgers, PATTERNS["FSDP"] * 20, seq)
    assert not hosts.requests


def test_two_different_operations_are_never_both_admitted(cluster):
    """Ranks run ahead of each other at random, and some post another operation, skip a comparison or withdraw."""
    hosts, chance, refusals = cluster(0, 0, 1, 2), random.Random(0), 0
    for trial in range(share_of(150)):
        ledgers, channel = hosts.ledgers(), channel_named(str(trial))
        program = [*chance.choice(["a", "ab", "aab"]) * 12, *chance.choices("ab", k=2), *"a" * 8]
        programs = [list(program) for _ in ledgers]
        wrong_at = chance.randrange(len(program))
        for rank in chance.sample(range(len(ledgers)), chance.randrange(len(ledgers) + 1)):
            programs[rank][wrong_at] = chance.choice("abc")
        skipped = (chance.randrange(len(ledgers)), chance.randrange(wrong_at)) if wrong_at and trial % 5 == 0 else None
        admitted, positions = collections.defaultdict(set), dict.fromkeys(range(len(ledgers)), 0)
        speeds = [chance.choice([1, 20]) for _ in ledgers]
        while positions:
            [rank] = chance.choices(list(positions), [speeds[each] for each in positions])
            index = positions.pop(rank)
            if chance.random() < 0.03 and (rank, index) != skipped:
                ledgers[rank].agree(channel, index + 1, digest("rejected"))
                ledgers[rank].withdraw(channel, index + 1)
            if (rank, index) == skipped or ledgers[rank].agree(channel, index + 1, digest(programs[rank][index])):
                admitted[index].add(programs[rank][index])
                positions.update({rank: index + 1} if index + 1 < len(program) else {})
            else:
                refusals += 1
                assert len({each[index] for each in programs}) > 1, f"a false alarm in trial {trial}"
        assert all(len(names) == 1 for names in admitted.values()), trial
    assert refusals > share_of(50)


def test_a_deviation_is_refused_when_a_peer_is_thousands_of_operations_ahead(cluster):
    ahead, behind = cluster(0, 1).ledgers()
    seq = post([ahead, behind], "a" * 10)
    post([ahead], "a" * 20_000, seq)
    assert not behind.agree(CHANNEL, seq + 1, digest("b"))


@pytest.mark.parametrize("hosts", [(0, 0), (0, 1)], ids=["one host", "several hosts"])
def test_signatures_that_differ_in_any_one_bit_disagree(cluster, hosts):
    world = cluster(*hosts)
    for bit in range(63):
        ledgers = world.ledgers()
        channel = channel_named(f"bit {bit}")
        seq = post(ledgers, "a" * 10, channel=channel) + 1
        assert ledgers[0].agree(channel, seq, digest("a"))
        assert not ledgers[1].agree(channel, seq, digest("a") ^ (1 << bit)), bit


@pytest.fixture(params=[(0, 0, 0), (0, 0, 1)], ids=["one host", "several hosts"])
def cramped(request, cluster, monkeypatch):
    """Ledgers with so little room that nearly every entry takes another's place."""
    monkeypatch.setattr(shared_memory, "_BLOCKS", 3)
    monkeypatch.setattr(shared_memory, "_BLOCK_ROWS", 2)
    monkeypatch.setattr(prediction_logs, "_ENTRIES", 4)
    monkeypatch.setattr(store, "_ENTRIES_KEPT", 2)
    monkeypatch.setattr(store, "_TABLES_KEPT", 1)
    return cluster(*request.param)


def test_no_entry_is_lost_however_far_a_rank_leads_on_however_many_channels(cramped):
    chance, length = random.Random(0), 40
    for trial in range(share_of(60)):
        ledgers = {channel_named(f"{trial}/{number}"): cramped.ledgers() for number in range(3)}
        wrong = chance.choice(list(ledgers)), chance.randrange(3), chance.randrange(1, length + 1)
        posted = {(channel, rank): 0 for channel in ledgers for rank in range(3)}
        speeds, admitted, refused = chance.sample([1, 5, 200], 3), collections.defaultdict(set), set()
        while able := [each for each, count in posted.items() if count < length and each not in refused]:
            [(channel, rank)] = chance.choices(able, [speeds[rank] for _, rank in able])
            seq, ledger = posted[channel, rank] + 1, ledgers[channel][rank]
            is_wrong = (channel, rank, seq) == wrong
            if chance.random() < 0.03:
                ledger.agree(channel, seq, digest("rejected"))
                ledger.withdraw(channel, seq)
            if trial % 2:
                splits = ((1,) * 3, (1 + is_wrong * (rank != 0), 1 + is_wrong * (rank != 1), 1))
                agreed = ledger.agree_on_splits(channel, seq, rank, splits)
            else:
                agreed = ledger.agree(channel, seq, digest(is_wrong))
            if not agreed:
                assert (channel, seq) == wrong[::2], f"a false alarm in trial {trial}"
                refused.add((channel, rank))
                continue
            admitted[channel, seq].add(rank)
            posted[channel, rank] = seq
            channel.settled_through = min(posted[channel, each] for each in range(3))
        assert len(admitted[wrong[::2]]) < 3 and refused, trial


def test_entries_that_have_moved_to_the_store_leave_it_once_they_are_settled(cramped):
    ledgers, channel, seq = cramped.ledgers(), channel_named("backlog"), 0
    seq = post(ledgers, "a" * 10, channel=channel)
    for ledger in ledgers:
        post([ledger], "a" * 100, seq, channel)
    seq, during = seq + 100, cramped.keys()
    for name in random.Random(0).choices("abcdefgh", k=300):
        channel.settled_through = seq
        seq = post(ledgers, name, seq, channel)
    assert during > 90 and cramped.keys() < 15


def test_a_predicted_operation_that_is_withdrawn_binds_nobody(cluster):
    first, second = ledgers = cluster(0, 1).ledgers()
    seq = post(ledgers, "a" * 10) + 1
    assert first.agree(CHANNEL, seq, digest("a")) and not second.agree(CHANNEL, seq, digest("b"))
    first.withdraw(CHANNEL, seq)
    assert second.agree(CHANNEL, seq, digest("b")) and not first.agree(CHANNEL, seq, digest("a"))


@pytest.fixture(params=["one host", "several hosts"])
def ledgers(request, cluster):
    """Of 20 ranks."""
    return cluster(*(rank % 2 * (request.param != "one host") for rank in range(20))).ledgers()


def test_any_wrong_split_is_found_in_a_large_group(ledgers):
    chance, ranks = random.Random(0), list(range(len(ledgers)))
    for seq in range(1, 61):
        sent = [[chance.randrange(3) if seq % 3 else 2 for _ in ranks] for _ in ranks]
        expected = [[sent[source][rank] for source in ranks] for rank in ranks]
        expected[chance.choice(ranks)][chance.choice(ranks)] += seq % 2
        order = chance.sample(ranks, len(ranks))
        agreed = [ledgers[r].agree_on_splits(CHANNEL, seq, r, (tuple(sent[r]), tuple(expected[r]))) for r in order]
        assert agreed.count(False) == seq % 2, seq


def test_a_withdrawn_entry_binds_nobody(ledgers):
    first, second, third = ledgers[:3]
    assert first.agree(CHANNEL, 1, 100) and first.agree_on_splits(CHANNEL, 1, 0, ((1, 5), (1, 5)))
    first.withdraw(CHANNEL, 1)
    first.withdraw_splits(CHANNEL, 1, 0, 2)
    assert second.agree(CHANNEL, 1, 200) and second.agree_on_splits(CHANNEL, 1, 1, ((2, 2), (2, 2)))
    assert first.agree(CHANNEL, 1, 200) and first.agree_on_splits(CHANNEL, 1, 0, ((3, 2), (3, 2)))
    assert not third.agree(CHANNEL, 1, 100)
