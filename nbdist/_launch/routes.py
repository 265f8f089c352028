"""Chooses each host's network interface, from what the hosts found they could reach. Pure."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nbdist._protocol.hosts import Interface

MAX_CALLERS = 8
"""In a large pool a host is tried by this many others, and not by all."""

Outcomes = Mapping[int, Mapping[tuple[int, str], str]]
"""By caller, then by callee and address: what went wrong, or an empty text."""


@dataclass(frozen=True)
class Station:
    """A host, as far as the network goes. The first of a pool runs the controller and the store."""

    candidates: tuple[Interface, ...]
    has_ranks: bool = True
    nccl_setting: str = ""


def callers_of(callee: int, stations: Sequence[Station]) -> list[int]:
    others = [number for number, station in enumerate(stations) if station.has_ranks and number != callee]
    return others if callee == 0 else sorted(others, key=lambda n: (n - callee) % len(stations))[:MAX_CALLERS]


def choose(stations: Sequence[Station], outcomes: Outcomes) -> list[Interface | None]:
    """Return each host's interface, or None if it has no address at which all its callers reached it."""
    reached = [
        [
            interface
            for interface in station.candidates
            if all(outcomes[caller].get((number, interface.address)) == "" for caller in callers_of(number, stations))
        ]
        for number, station in enumerate(stations)
    ]
    with_ranks = [number for number, station in enumerate(stations) if station.has_ranks]
    one_machine = all(any(interface.is_loopback for interface in reached[number]) for number in with_ranks)
    users = collections.Counter(network for number in with_ranks for network in {i.network for i in reached[number]})

    def best(number: int, station: Station) -> Interface | None:
        def merit(interface: Interface) -> tuple[bool, bool, int, int]:
            named = nccl_allows(station.nccl_setting, interface.name)
            return named, interface.is_loopback, users[interface.network], interface.speed

        usable = [each for each in reached[number] if one_machine or not each.is_loopback]
        return max(usable, key=merit, default=None)

    return [best(number, station) for number, station in enumerate(stations)]


def equals_of(chosen: Interface, number: int, interfaces: Sequence[Interface], outcomes: Outcomes) -> list[Interface]:
    """A host's other interfaces that are as fast as the chosen one, and on which all its callers reached it."""

    def reached(interface: Interface) -> bool:
        calls = (of_caller.get((number, interface.address)) for of_caller in outcomes.values())
        return {problem for problem in calls if problem is not None} == {""}

    others = [] if chosen.is_loopback else [each for each in interfaces if each != chosen and not each.is_loopback]
    return [each for each in others if each.speed >= chosen.speed and reached(each)]


def nccl_allows(setting: str, name: str) -> bool:
    """NCCL_SOCKET_IFNAME lists prefixes; `=` makes them whole names, and `^` excludes them."""
    listed = setting.lstrip("^=").split(",")
    matches = name in listed if "=" in setting[:2] else name.startswith(tuple(listed))
    return matches != setting.startswith("^")
