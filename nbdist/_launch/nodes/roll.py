"""Which nodes have come, whether they fit together, and how they are numbered. Pure."""

from __future__ import annotations

import pickle
from collections.abc import Sequence

from nbdist._launch.nodes.rendezvous import noun_for
from nbdist._protocol.nodes import Greeting, Hello
from nbdist._protocol.ranks import span
from nbdist._version import VERSION

LEADER = b"leader"
"""Stands for the leader itself among the peers' ids."""

_MAX_NAMES = 8


class Misfit(Exception):
    """A node of this job contradicts the others, so the job cannot start."""


class Roll:
    def __init__(self, own: Hello) -> None:
        self.present = {LEADER: own}
        self._own = own
        self._noun = noun_for(own)
        self._numbers = {LEADER: 0}

    @property
    def is_complete(self) -> bool:
        return len(self.present) == self._own.size

    def admit(self, peer: bytes, greeting: Greeting) -> None:
        """Add the node, or raise `Misfit`."""
        here = self._own.node.hostname
        there = greeting.hostname
        if greeting.version != VERSION:
            raise Misfit(f"{there} has nbdist {greeting.version}, but {here} has {VERSION}. Install the same on both")
        hello: Hello = pickle.loads(greeting.hello)
        if hello.problem:
            raise Misfit(hello.problem)
        if noun_for(hello) != self._noun:
            raise Misfit(f"of {there} and {here}, one runs `nbdist run` and one `nbdist wrap`. Use the same on both")
        if hello.size != self._own.size:
            sizes = f"{there} expects {hello.size} {self._noun}s, but {here} expects {self._own.size}"
            raise Misfit(f"{sizes}. Give all the same {'--nnodes' if self._noun == 'node' else 'world size'}")
        if (hello.number is None) != (self._own.number is None):
            raise Misfit(f"{there} and {here} differ in --rdzv-backend. Give all the same")
        for other in self.present.values():
            if hello.number is not None and hello.number == other.number:
                what = "node rank" if self._noun == "node" else "rank"
                raise Misfit(
                    f"two {self._noun}s have the {what} {hello.number}: one on {other.node.hostname}, and one on "
                    f"{there}. Give each its own, from 0 to {hello.size - 1}"
                )
        self.present[peer] = hello
        if hello.number is not None:
            self._numbers[peer] = hello.number

    def remove(self, peer: bytes) -> None:
        del self.present[peer]
        self._numbers.pop(peer, None)

    def number_all(self) -> list[bytes]:
        """Return the peers by node rank. Those without one get the free ranks, in the order of their host names."""
        free = self._free_numbers()
        unnumbered = [peer for peer in self.present if peer not in self._numbers]
        unnumbered.sort(key=lambda peer: self.present[peer].node.hostname)
        self._numbers.update(zip(unnumbered, free, strict=True))
        return sorted(self.present, key=self._numbers.__getitem__)

    def name(self, peer: bytes) -> str:
        hostname = self.present[peer].node.hostname
        if peer in self._numbers:
            return f"{self._noun} {self._numbers[peer]} ({hostname})"
        return f"the {self._noun} on {hostname}"

    def describe(self) -> str:
        """Say who has come, and who has not."""
        size = self._own.size
        peers = sorted(self.present, key=lambda peer: self._numbers.get(peer, size))
        come = f"{len(peers)} of {size} {self._noun}s {'has' if len(peers) == 1 else 'have'} come"
        if self._own.number is None:
            hostnames = [self.present[peer].node.hostname for peer in peers]
            return f"{come}: {_listed(hostnames)}. Missing: {size - len(peers)} more"
        missing = self._free_numbers()
        noun = self._noun if len(missing) == 1 else f"{self._noun}s"
        return f"{come}: {_listed([self.name(peer) for peer in peers])}. Missing: {noun} {span(missing)}"

    def _free_numbers(self) -> list[int]:
        return sorted(set(range(self._own.size)) - set(self._numbers.values()))


def _listed(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMES:
        return f"{', '.join(names[:_MAX_NAMES])} and {len(names) - _MAX_NAMES} more"
    return ", ".join(names)
