"""Brings up the supervisors: all of them for a new pool, or those of lost hosts again."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import platform
import secrets
import sys
from collections.abc import Sequence
from functools import partial

import zmq

from nbdist._client.connecting import connect_hosts
from nbdist._client.deadline import Deadline, fail, name_hosts
from nbdist._client.pool import Host, Pool
from nbdist._launch import hostlist, placement, routes, versions
from nbdist._launch.hostlist import HostSpec
from nbdist._launch.launchers import HostLauncher, LocalLauncher
from nbdist._launch.lifeline import Lifeline
from nbdist._launch.slurm import Node, SlurmLauncher
from nbdist._launch.ssh import SshLauncher
from nbdist._protocol import hosts as protocol

_OUTPUT_BUDGET = 2_400_000  # Jupyter's server drops output beyond 3 MB in three seconds
_SMALLEST_OUTPUT_BUDGET = 20_000
_DESCRIPTORS_FOR_THE_CLIENT = 24
_DESCRIPTORS_PER_HOST = 5
_LOGINS_AT_ONCE = 8  # sshd, as on a jump host, starts to drop connections beyond ten unfinished logins


def new_launcher(pool: Pool, name: str, nodes: Sequence[Node]) -> HostLauncher:
    if pool.allocation:
        node = next((node for node in nodes if node.name == name), None)
        if node is None:
            fail(
                f"{name} is no longer part of Slurm job {pool.allocation.job}.", advice=["Start anew with %dist_init."]
            )
        return SlurmLauncher(node, pool.allocation, pool.options)
    if HostSpec(name).is_local:
        return LocalLauncher(name, pool.options.local_python(name), pool.options.early_env)
    return SshLauncher(name, pool.options)


def start_supervisors(pool: Pool, nodes: Sequence[Node], deadline: Deadline) -> None:
    options = pool.options
    specs = options.host_list or hostlist.with_total([HostSpec(node.name) for node in nodes], options.num_processes)
    workers = [Host(new_launcher(pool, spec.name, nodes), spec.count) for spec in specs]
    # The controller and the store stay with the kernel, so that any other machine may fail.
    head = [Host(LocalLauncher("localhost", sys.executable, {}))] if workers[0].launcher.is_remote else []
    pool.hosts = [*head, *workers]
    _require_descriptors(_DESCRIPTORS_FOR_THE_CLIENT + _DESCRIPTORS_PER_HOST * len(pool.hosts))
    _launch(pool, pool.hosts, deadline)
    pool.notes += versions.remarks(_check_versions(pool.hosts), platform.python_version())
    pool.placement = placement.place(options, [(host.facts, host.count) for host in workers if host.facts])
    for host, share in zip(workers, pool.placement.shares, strict=True):
        host.share = share
    connect_hosts(pool, pool.hosts, deadline)
    curve = zmq.curve_keypair() if any(host.launcher.is_remote for host in workers) else ()
    pool.keys = protocol.Keys(secrets.token_hex(32), *(key.decode() for key in curve))
    _prepare(pool, pool.hosts, pool.hosts, deadline)


def restart_supervisors(pool: Pool, successors: dict[Host, Host], deadline: Deadline) -> None:
    """The pool is changed only if all of them come up."""
    fresh, everyone = list(successors.values()), [successors.get(host, host) for host in pool.hosts]
    try:
        _launch(pool, fresh, deadline)
        _check_versions(everyone)
        connect_hosts(pool, everyone, deadline)
        _prepare(pool, fresh, everyone, deadline)
    except BaseException:
        for host in fresh:
            host.stop()
        for host in fresh:
            host.launcher.join()
        raise
    pool.hosts = everyone


def _require_descriptors(count: int) -> None:
    """Raises now, because libzmq may abort the kernel when it runs out of them."""
    with contextlib.ExitStack() as files:
        for _ in range(count):
            files.enter_context(open(os.devnull, "rb", buffering=0))


def _launch(pool: Pool, hosts: Sequence[Host], deadline: Deadline) -> None:
    def logging_in() -> int:
        return sum(isinstance(h.launcher, SshLauncher) and h.launcher.running and not h.facts for h in hosts)

    names = name_hosts([host for host in hosts if host.count != 0])
    pool.listener.progress("Starting the supervisor…" if names == "localhost" else f"Reaching {names}…")
    for host in hosts:
        pool.wait(lambda: logging_in() < _LOGINS_AT_ONCE, deadline.left, lambda: deadline.check(hosts))
        host.launcher.start(partial(pool.on_event, host))
    deadline.await_hosts(hosts, lambda host: host.facts, "did not start a supervisor")
    notebook = pool.hosts[0].facts
    for host in hosts:
        assert host.facts is not None and notebook is not None
        host.facts = _with_notebook_interfaces(host.facts, notebook)
        if any(each.launcher.is_remote for each in pool.hosts):  # a site's file must not take a pool off loopback
            environment = {**host.facts.site_environment, **host.facts.environment}
            host.facts = dataclasses.replace(host.facts, environment=environment)


def _with_notebook_interfaces(facts: protocol.HostFacts, notebook: protocol.HostFacts) -> protocol.HostFacts:
    """ssh passes no variables on. The notebook's choice of interface applies wherever it names one."""
    usable = {
        name: value
        for name, value in notebook.environment.items()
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


def _prepare(pool: Pool, hosts: Sequence[Host], everyone: Sequence[Host], deadline: Deadline) -> None:
    options, head, folder = pool.options, pool.hosts[0], _working_folder()
    assert head.interface is not None
    pool.listener.progress("Importing torch…")
    budget = max(_SMALLEST_OUTPUT_BUDGET, _OUTPUT_BUDGET // len(pool.placement.hosts))
    outcomes = {number: host.dialled.outcomes for number, host in enumerate(everyone) if host.dialled}
    for host in hosts:
        assert host.facts is not None and host.interface is not None
        if host.launcher.is_remote:
            host.lifeline = Lifeline(head.interface.address, options.orphan_timeout)
            host.launcher.send(host.lifeline.invitation)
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
        host.launcher.send(protocol.Prepare(keys, folder, environment, fork, budget, serve_on))
    deadline.await_hosts(hosts, lambda host: not host.lifeline or host.lifeline.accept(), "did not call the notebook")
    deadline.await_hosts(hosts, lambda host: host.prepared, "did not finish importing torch")
    if elsewhere := {
        host: host.prepared.other_folder for host in hosts if host.prepared and host.prepared.other_folder
    }:
        pool.notes.append(
            f"The folder {folder} is missing on {name_hosts(list(elsewhere))}: the ranks there start in "
            f"{next(iter(elsewhere.values()))}, and do not see the notebook's files."
        )


def _working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted
        return os.environ.get("PWD", "")
