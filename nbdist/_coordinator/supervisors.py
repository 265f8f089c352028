"""Brings up the supervisors: all of them for a new pool, or those of lost hosts again."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from nbdist._coordinator.connecting import connect_hosts
from nbdist._coordinator.deadline import Deadline, fail, name_hosts
from nbdist._coordinator.members import Host
from nbdist._coordinator.pool import Pool
from nbdist._launch import hostlist, placement, routes, versions
from nbdist._launch.hostlist import HostSpec
from nbdist._protocol import hosts as protocol
from nbdist._protocol.launcher import AwaitExit, Node, OpenLifeline, StartHost

_OUTPUT_BUDGET = 2_400_000  # Jupyter's server drops output beyond 3 MB in three seconds
_SMALLEST_OUTPUT_BUDGET = 20_000
_LOGINS_AT_ONCE = 8  # sshd, as on a jump host, starts to drop connections beyond ten unfinished logins


def new_host(pool: Pool, name: str, count: int | None, nodes: Sequence[Node]) -> Host:
    node = next((node for node in nodes if node.name == name), None)
    if pool.slurm and node is None:
        fail(f"{name} is no longer part of Slurm job {pool.slurm.id}.", advice=["Start anew with %dist_init."])
    is_local = name == pool.notebook.route.host if pool.notebook else pool.options.host_named(name).is_local
    return Host(pool.loop.new_id(), name, bool(node) or not is_local, count, node)


async def stop_supervisors(pool: Pool, hosts: Sequence[Host]) -> None:
    """Returns once their processes have gone, and with them their hold on the GPUs."""
    for host in hosts:
        pool.stop_host(host)
    await pool.ask_launcher(AwaitExit(tuple(host.id for host in hosts)))
    for host in hosts:
        pool.links.pop(host.id, None)


async def start_supervisors(pool: Pool, nodes: Sequence[Node], deadline: Deadline) -> None:
    options = pool.options
    specs = options.host_list or hostlist.with_total([HostSpec(node.name) for node in nodes], options.num_processes)
    workers = [new_host(pool, spec.name, spec.count, nodes) for spec in specs]
    # The controller and the store stay with the coordinator, so that any other machine may fail.
    head = [Host(pool.loop.new_id(), "localhost")] if workers[0].is_remote else []
    pool.hosts = [*head, *workers]
    await _launch(pool, pool.hosts, deadline)
    pool.notes += versions.remarks(_check_versions(pool.hosts), pool.python_version)
    pool.placement = placement.place(options, [(host.facts, host.count) for host in workers if host.facts])
    for host, share in zip(workers, pool.placement.shares, strict=True):
        host.share = share
    await connect_hosts(pool, pool.hosts, deadline)
    if not any(host.is_remote for host in workers):
        pool.keys = protocol.Keys(pool.keys.signing)  # nothing leaves the machine, so nothing is encrypted
    await _prepare(pool, pool.hosts, pool.hosts, deadline)


async def restart_supervisors(pool: Pool, successors: dict[Host, Host], deadline: Deadline) -> None:
    """The pool is changed only if all of them come up."""
    fresh = list(successors.values())
    everyone = [successors.get(host, host) for host in pool.hosts]
    try:
        await _launch(pool, fresh, deadline)
        _check_versions(everyone)
        await connect_hosts(pool, everyone, deadline)
        await _prepare(pool, fresh, everyone, deadline)
    except Exception:
        await stop_supervisors(pool, fresh)
        raise
    pool.hosts = everyone


async def _launch(pool: Pool, hosts: Sequence[Host], deadline: Deadline) -> None:
    def logging_in() -> int:
        return sum(h.is_remote and h.id in pool.links and not (h.node or h.lost or h.facts) for h in hosts)

    names = name_hosts([host for host in hosts if host.count != 0])
    pool.listener.progress("Starting the supervisor…" if names == "localhost" else f"Reaching {names}…")
    for host in hosts:
        await pool.wait(lambda: logging_in() < _LOGINS_AT_ONCE, deadline.left, lambda: deadline.check(hosts))
        pool.links[host.id] = host
        await pool.ask_launcher(StartHost(host.id, host.name, pool.options, host.node, is_head=host.count == 0))
    await deadline.await_hosts(hosts, lambda host: host.facts, "did not start a supervisor")
    head = pool.hosts[0].facts
    for host in hosts:
        assert host.facts is not None and head is not None
        host.facts = _with_notebook_interfaces(
            host.facts, pool.notebook.variables if pool.notebook else head.environment
        )
        if any(each.is_remote for each in pool.hosts):  # a site's file must not take a pool off loopback
            environment = {**host.facts.site_environment, **host.facts.environment}
            host.facts = dataclasses.replace(host.facts, environment=environment)


def _with_notebook_interfaces(facts: protocol.HostFacts, notebook: Mapping[str, str]) -> protocol.HostFacts:
    """ssh passes no variables on. The notebook's choice of interface applies wherever it names one."""
    usable = {
        name: value
        for name, value in notebook.items()
        if name.endswith("_SOCKET_IFNAME")
        and any(routes.nccl_allows(value if "NCCL" in name else f"={value}", each.name) for each in facts.interfaces)
    }
    return dataclasses.replace(facts, environment={**usable, **facts.environment})


def _check_versions(hosts: Sequence[Host]) -> versions.Versions:
    for host in hosts:
        if host.facts and not host.facts.versions["torch"]:
            other = f", or choose another interpreter with --python {host.name}=PATH" if host.count != 0 else ""
            fail(
                f"the Python on {host.name} lacks the package torch.", advice=[f"Run `pip install torch` there{other}."]
            )
    found = {host.name: host.facts.versions for host in hosts if host.facts and host.count != 0}
    if misfit := versions.find_misfit(found):
        fail(f"{misfit.summary}.", advice=[misfit.advice])
    return found


async def _prepare(pool: Pool, hosts: Sequence[Host], everyone: Sequence[Host], deadline: Deadline) -> None:
    options = pool.options
    head = pool.hosts[0]
    folder = pool.folder
    assert head.interface is not None
    pool.listener.progress("Preparing the hosts…" if options.script_layout else "Importing torch…")
    budget = max(_SMALLEST_OUTPUT_BUDGET, _OUTPUT_BUDGET // len(pool.placement.hosts))
    outcomes = {number: host.dialled.outcomes for number, host in enumerate(everyone) if host.dialled}
    for host in hosts:
        assert host.facts is not None and host.interface is not None
        if host.is_remote:
            await pool.ask_launcher(OpenLifeline(host.id, head.interface.address, options.orphan_timeout))
        share = (
            placement.Share(host.facts, 0, ())
            if host.share is None
            else dataclasses.replace(host.share, facts=host.facts)
        )
        others = routes.equals_of(host.interface, everyone.index(host), host.facts.interfaces, outcomes)
        environment = placement.host_environment(options, pool.placement, share, host.interface, others)
        keys = pool.keys if host is head else dataclasses.replace(pool.keys, curve_secret="")
        serve_on = head.interface.address if host is head else None
        fork = placement.uses_fork(options, host.facts)
        seconds = options.seconds_for_handlers if options.script_layout else None
        batch_node = options.host_named(host.name).batch_node
        own_folder = batch_node.folder if batch_node else folder
        pool.command(host, protocol.Prepare(keys, own_folder, environment, fork, budget, serve_on, seconds))
    await deadline.await_hosts(hosts, lambda host: not host.is_remote or host.lifeline, "did not call the coordinator")
    await deadline.await_hosts(hosts, lambda host: host.prepared, "did not finish importing torch")
    if elsewhere := {
        host: host.prepared.other_folder for host in hosts if host.prepared and host.prepared.other_folder
    }:
        pool.notes.append(
            f"The folder {folder} is missing on {name_hosts(list(elsewhere))}: the ranks there start in "
            f"{next(iter(elsewhere.values()))}, and do not see the notebook's files."
        )
