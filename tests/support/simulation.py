"""Ranks that run lists of blocking operations, and the snapshots that they would give."""

import collections
from dataclasses import dataclass, replace

from nbdist._diagnosis import RankView
from nbdist._protocol.facts import Op, Snapshot, message_channel


@dataclass(frozen=True)
class Call:
    name: str
    channel: str
    members: tuple
    signature: int = 0
    peer: int | None = None

    @staticmethod
    def send(rank, peer, tag=0):
        return Call("send", message_channel("world", rank, peer, tag), (rank, peer), peer=peer)

    @staticmethod
    def recv(rank, peer, tag=0):
        return Call("recv", message_channel("world", peer, rank, tag), (peer, rank), peer=peer)


def sound_programs(chance, groups):
    """One list of calls per rank, which can all finish. The first group holds every rank."""
    size = len(groups[0])
    programs = [[] for _ in range(size)]
    for _ in range(chance.randint(1, 12)):
        if chance.random() < 0.5:
            source, destination, tag = *chance.sample(range(size), 2), chance.randint(0, 1)
            programs[source].append(Call.send(source, destination, tag))
            programs[destination].append(Call.recv(destination, source, tag))
        else:
            number, signature = chance.randrange(len(groups)), chance.randint(0, 1)
            for rank in groups[number]:
                programs[rank].append(
                    Call(("all_reduce", "barrier")[signature], f"g{number}", groups[number], signature)
                )
    return programs


def random_programs(chance):
    """With up to two of the mistakes that people make."""
    size = chance.randint(2, 6)
    groups = [tuple(range(size)), *(tuple(sorted(chance.sample(range(size), chance.randint(2, size)))) for _ in "ab")]
    programs = sound_programs(chance, groups)
    for _ in range(chance.choice((0, 1, 1, 2))):
        program = chance.choice([program for program in programs if program] or [None])
        if program:
            index, mistake = chance.randrange(len(program)), chance.random()
            if mistake < 0.3:
                del program[index]
            elif mistake < 0.5:
                program[index] = replace(program[index], signature=7)
            else:
                program.insert(chance.randrange(len(program)), program.pop(index))
    return programs


class Simulation:
    def __init__(self, programs):
        self._todo = [collections.deque(program) for program in programs]
        self._posted = [collections.Counter() for _ in programs]
        self._ops = [[] for _ in programs]
        self._blocked = [False] * len(programs)
        self._ended = [False] * len(programs)
        self._versions = [0] * len(programs)
        self._ledger = {}

    @classmethod
    def at_scale(cls, kind, size):
        everyone = Call("all_reduce", "world", tuple(range(size)))
        programs = {
            "missing": [[everyone]] * (size - 1) + [[]],
            "mismatch": [[everyone]] * (size - 1) + [[replace(everyone, signature=1)]],
            "deadlock": [[Call.recv(rank, (rank + 1) % size)] for rank in range(size)],
        }[kind]
        simulation = cls([[everyone] * 7 + program for program in programs])
        for _ in range(15):
            for rank in range(size):
                simulation.advance(rank)
        return simulation

    @property
    def finished(self):
        return all(self._ended)

    def movable(self):
        return [rank for rank, ended in enumerate(self._ended) if not ended and self._can_move(rank)]

    def _can_move(self, rank):
        op = self._ops[rank][-1] if self._blocked[rank] else None
        return op is None or all(self._posted[member][op.channel] >= op.seq for member in op.members)

    def advance(self, rank):
        self._versions[rank] += 1
        if self._blocked[rank]:
            self._blocked[rank] = False
        elif self._todo[rank]:
            call = self._todo[rank].popleft()
            seq = self._posted[rank][call.channel] + 1
            refused = self._ledger.setdefault((call.channel, seq), call.signature) != call.signature
            self._posted[rank][call.channel] += not refused
            op = Op(
                call.name, call.channel, seq, call.members, signature=call.signature, peer=call.peer, must_match=True
            )
            self._ops[rank].append(replace(op, refused=refused))
            self._blocked[rank] = True
        else:
            self._ended[rank] = True

    def views(self):
        return [self._view(rank) for rank in range(len(self._todo))]

    def _view(self, rank):
        ops, blocked, ended = self._ops[rank], self._blocked[rank], self._ended[rank]
        snapshot = Snapshot(
            rank,
            cell=1,
            version=self._versions[rank],
            free=not (blocked or ended),
            posted=dict(self._posted[rank]),
            pending=(replace(ops[-1], waiter=1, waited=10.0),) if blocked else (),
            recent=tuple(ops[-8:]),
        )
        return RankView(rank, "finished" if ended else "running", snapshot)
