"""Ranks whose hosts queue operations on GPU streams and run on, and the snapshots that they would give."""

import collections
from dataclasses import dataclass, replace

from nbdist._diagnosis import RankView
from nbdist._protocol.facts import Op, Snapshot

STREAMS = (0, 1)


@dataclass(frozen=True)
class Step:
    action: str
    """`launch` on a stream, `order` it after the other stream, `read` from it, or `block` in a CPU operation."""
    stream: int = 0
    channel: str = ""
    members: tuple = ()


def random_programs(chance):
    """They can all finish, until up to two steps are dropped or moved."""
    size = chance.randint(2, 4)
    groups = [tuple(range(size)), *(tuple(sorted(chance.sample(range(size), chance.randint(2, size)))) for _ in "ab")]
    programs = [[] for _ in range(size)]
    for _ in range(chance.randint(2, 8)):
        number, action = chance.randrange(len(groups)), chance.choice(("launch", "launch", "launch", "block"))
        for rank in groups[number]:
            programs[rank].append(Step(action, chance.choice(STREAMS), f"{action}{number}", groups[number]))
            if chance.random() < 0.4:
                programs[rank].append(Step(chance.choice(("order", "read")), chance.choice(STREAMS)))
    for _ in range(chance.choice((0, 1, 2, 2))):
        if program := chance.choice(programs):
            step = program.pop(chance.randrange(len(program)))
            if chance.random() < 0.8:
                program.insert(chance.randint(0, len(program)), step)
    return programs


class Rank:
    def __init__(self, program):
        self.todo = collections.deque([*program, *(Step("read", stream) for stream in STREAMS)])
        self.posted = collections.Counter()
        self.ops = []
        self.pending = {}
        self.streams = {stream: set() for stream in STREAMS}
        self.waits_for = set()
        self.version = 0

    @property
    def is_blocked(self):
        return not self.waits_for.isdisjoint(self.pending)

    @property
    def has_ended(self):
        return not (self.todo or self.is_blocked)

    def has_started(self, key):
        return self.posted[key[0]] >= key[1] and self.pending.keys().isdisjoint(self.behind(key))

    def behind(self, key):
        return self.pending[key].behind if key in self.pending else ()

    def advance(self):
        step = self.todo.popleft()
        self.version += 1
        if step.action == "order":
            self.streams[step.stream] |= self.streams[1 - step.stream]
        elif step.action == "read":
            self.waits_for = set(self.streams[step.stream])
        else:
            self.posted[step.channel] += 1
            op = Op("all_reduce", step.channel, self.posted[step.channel], step.members, must_match=True)
            if step.action == "launch":
                earlier = self.streams[step.stream] | {key for key in self.pending if key[0] == step.channel}
                op = replace(op, on_stream=True, awaited=True, behind=tuple(sorted(earlier)))
                self.streams[step.stream].add(op.key)
            else:
                self.waits_for = {op.key}
            self.pending[op.key] = op
            self.ops.append(op)

    def view(self, number):
        pending = [
            replace(op, waiter=1 if key in self.waits_for else None, behind=tuple(self.pending.keys() & op.behind))
            for key, op in self.pending.items()
        ]
        free = not (self.is_blocked or self.has_ended)
        recent = tuple(replace(op, awaited=False, behind=()) for op in self.ops[-8:])
        snapshot = Snapshot(
            number, 1, self.version, free, posted=dict(self.posted), pending=tuple(pending), recent=recent
        )
        return RankView(number, "finished" if self.has_ended else "running", snapshot)


def run(chance):
    """Whether the program finishes, and every state on the way, under a random scheduler."""
    ranks = [Rank(program) for program in random_programs(chance)]
    moments = []
    while True:
        moments.append([rank.view(number) for number, rank in enumerate(ranks)])
        moves = [(rank, None) for rank in ranks if rank.todo and not rank.is_blocked]
        for rank in ranks:
            ready = (key for key, op in rank.pending.items() if all(ranks[m].has_started(key) for m in op.members))
            moves += [(rank, key) for key in ready]
        if not moves:
            return all(rank.has_ended for rank in ranks), moments
        rank, key = chance.choice(moves)
        rank.pending.pop(key) if key else rank.advance()
