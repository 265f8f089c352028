"""Has the hosts call each other, and gives each the interface on which the others reached it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from nbdist._coordinator.deadline import Deadline, fail
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._errors import NotebookUnreachable, OptionError
from nbdist._launch import routes
from nbdist._protocol import hosts as protocol
from nbdist._protocol.hosts import LOOPBACK, Interface
from nbdist._protocol.launcher import Resolve

_SECONDS_TO_ANSWER_A_CALL = 4.0  # lets TCP repeat a lost first packet twice
_SECONDS_BEFORE_THE_COORDINATOR_MOVES = 2.0  # lets TCP repeat it once


async def connect_hosts(pool: Pool, hosts: Sequence[Host], deadline: Deadline) -> None:
    """Set each host's `interface`. A host that already has one keeps it."""
    options = pool.options
    if not any(host.is_remote for host in hosts):
        for host in hosts:
            host.interface = Interface(_facts(host).loopback, LOOPBACK)
        if options.master_addr not in (None, "localhost", LOOPBACK):
            pool.notes.append("-a has no effect here: on one machine, the pool uses loopback only.")
        return
    pool.listener.progress("Finding the network that the hosts share…")
    address = await pool.ask_launcher(Resolve(options.master_addr)) if options.master_addr else ""
    stations = [_station(pool, host, address if host is hosts[0] else "") for host in hosts]
    may_move = options.may_move_to_first_host and not (pool.notebook or pool.has_started)
    try:
        for host, station in zip(hosts, stations, strict=True):
            host.listening = None
            pool.command(host, protocol.Listen(tuple(interface.address for interface in station.candidates)))
        await deadline.await_hosts(hosts, lambda host: host.listening, "did not answer")
        for hasty in (True, False):
            seconds = _SECONDS_BEFORE_THE_COORDINATOR_MOVES if may_move and hasty else _SECONDS_TO_ANSWER_A_CALL
            outcomes = await _dial(pool, hosts, stations, deadline, seconds, hasty)
            chosen = routes.choose(stations, outcomes)
            if may_move and chosen[0] is None and not (hasty and _was_reached(0, outcomes)):
                raise NotebookUnreachable("The hosts cannot call this machine")
            if None not in chosen or deadline.left < 2 * _SECONDS_TO_ANSWER_A_CALL:
                break
    finally:
        for host in hosts:
            pool.command(host, protocol.Listen(()))
    if None in chosen:
        _explain(chosen.index(None), hosts, stations, outcomes, pool)
    for host, interface in zip(hosts, chosen, strict=True):
        host.interface = interface


def _station(pool: Pool, host: Host, address: str) -> routes.Station:
    """`address` is the one that the user has asked for there, if any."""
    options = pool.options
    facts = _facts(host)
    settings = {**facts.environment, **options.env}
    has_ranks = host.count != 0
    nccl = settings.get("NCCL_SOCKET_IFNAME", "")
    if host.interface:
        return routes.Station((host.interface,), has_ranks, nccl)
    candidates = facts.interfaces
    if wanted := settings.get("GLOO_SOCKET_IFNAME"):
        named = tuple(interface for interface in candidates if interface.name == wanted.split(",")[0])
        if has_ranks and not named:
            known = ", ".join(f"{interface.name} ({interface.address})" for interface in candidates)
            advice = f"It has {known}. Name one of those, or unset the variable and nbdist will choose."
            fail(f"GLOO_SOCKET_IFNAME is {wanted}, but {host.name} has no such interface.", advice=[advice])
        candidates, nccl = (named, nccl) if has_ranks else (candidates, f"={wanted}")  # only a preference there
    if address:
        asked = _interface_at(address, facts.interfaces)
        if asked:
            candidates = (asked,)
        else:
            pool.notes.append(f"-a {options.master_addr} was ignored: other hosts cannot reach a loopback address.")
    return routes.Station(candidates, has_ranks, nccl)


def _interface_at(address: str, interfaces: Sequence[Interface]) -> Interface | None:
    if address.startswith("127."):
        return None
    if found := next((interface for interface in interfaces if interface.address == address), None):
        return found
    known = ", ".join(interface.address for interface in interfaces if not interface.is_loopback)
    raise OptionError(f"-a {address} is no address of the coordinator's machine, which has {known}. Leave -a out")


async def _dial(
    pool: Pool,
    hosts: Sequence[Host],
    stations: Sequence[routes.Station],
    deadline: Deadline,
    seconds: float,
    hasty: bool,
) -> routes.Outcomes:
    callees: list[dict[int, tuple[protocol.Endpoint, ...]]] = [{} for _ in hosts]
    for number, host in enumerate(hosts):
        for caller in routes.callers_of(number, stations):
            callees[caller][number] = host.listening.endpoints if host.listening else ()
    seconds = min(seconds, deadline.left / 2)
    for host, to_call in zip(hosts, callees, strict=True):
        host.dialled = None
        pool.command(host, protocol.Dial(to_call, seconds, hasty))
    await deadline.await_hosts(hosts, lambda host: host.dialled, "did not finish testing the network")
    return {number: host.dialled.outcomes for number, host in enumerate(hosts) if host.dialled}


def _was_reached(callee: int, outcomes: routes.Outcomes) -> bool:
    return any(host == callee and not problem for calls in outcomes.values() for (host, _), problem in calls.items())


def _explain(
    callee: int, hosts: Sequence[Host], stations: Sequence[routes.Station], outcomes: routes.Outcomes, pool: Pool
) -> NoReturn:
    is_notebook = callee == 0 and not pool.notebook
    name = f"the notebook's machine ({_facts(hosts[0]).hostname})" if is_notebook else hosts[callee].name
    interfaces = [each for each in stations[callee].candidates if not each.is_loopback] or stations[callee].candidates

    def problems(caller: int) -> list[str]:
        found = ((each, outcomes[caller].get((callee, each.address), "not in service")) for each in interfaces)
        return [f"{each.address} ({each.name}): {problem}" for each, problem in found if problem]

    caller = max(routes.callers_of(callee, stations), key=lambda caller: len(problems(caller)), default=None)
    if caller is None or not problems(caller):
        fail(f"{name} has no IPv4 address that the other hosts could use.")
    advice = [f"Allow TCP on all ports from {hosts[caller].name} to {name}: torch picks its ports at random."]
    if is_notebook and pool.options.slurm:
        advice.append("If this machine is outside the cluster's network, run the notebook on a machine inside it.")
    elif is_notebook:
        advice.append(
            "If this machine is outside the cluster's network, give it no ranks, and add --coordinator first-host."
        )
    if len(stations[callee].candidates) < len(_facts(hosts[callee]).interfaces) and not hosts[callee].interface:
        setting = "-a" if callee == 0 and pool.options.master_addr else "GLOO_SOCKET_IFNAME"
        advice.insert(0, f"Only that address was tried, because of {setting}. Without it, nbdist tries them all.")
    fail(f"{hosts[caller].name} cannot connect to {name}. It tried {'; '.join(problems(caller))}.", advice=advice)


def _facts(host: Host) -> protocol.HostFacts:
    assert host.facts is not None
    return host.facts
