"""The launcher's links to the hosts and to Slurm, which it operates for the coordinator."""

from __future__ import annotations

import contextlib
import logging
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial

from nbdist._errors import OptionError
from nbdist._launch.launchers import HostLink, LocalLauncher
from nbdist._launch.lifeline import Lifeline
from nbdist._launch.nodes.link import NodeLink
from nbdist._launch.options import Options
from nbdist._launch.slurm import Allocation, SlurmError, SlurmLauncher
from nbdist._launch.ssh import OnwardSshLauncher, Ssh, SshLauncher
from nbdist._protocol import launcher as protocol
from nbdist._protocol.message import UnknownMessageError, unknown
from nbdist._protocol.nodes import BatchNode

_SECONDS_BETWEEN_POLLS = 0.25

_log = logging.getLogger(__name__)


class Links:
    def __init__(
        self, report: Callable[[protocol.Event], None], notebook: protocol.RemoteNotebook | None, folder: str
    ) -> None:
        self.launchers: dict[str, HostLink] = {}
        self._report = report
        self._notebook = notebook
        self._folder = folder
        self._lifelines: dict[str, Lifeline] = {}
        self._allocation: Allocation | None = None
        self._early: LocalLauncher | None = None
        self._used_descriptors: set[int] = set()
        self._watching = False
        self._closed = False
        self._lock = threading.RLock()

    def start_early(self, options: Options) -> None:
        """Start the supervisor that is sure to be on this machine, while the coordinator itself is starting."""
        is_sure = len(options.host_list) == 1 or options.batch_nodes
        if is_sure and options.host_list[0].is_local and not self._notebook:
            host = options.host_list[0]
            with contextlib.suppress(OptionError, OSError):  # the start reports it, when it tries again
                launcher = LocalLauncher(host.name, options.local_python(host.name), options.early_env)
                launcher.spawn()
                self._early = launcher

    def obey(self, command: protocol.LinkCommand) -> None:
        match command:
            case protocol.ToHost(host, message):
                if launcher := self.launchers.get(host):
                    launcher.send(message)
            case protocol.StopHost(host):
                self._stop(host)
            case protocol.Request(id, body):  # on a thread, since some requests take seconds
                threading.Thread(target=self._reply, args=(id, body), daemon=True).start()
            case _:
                _log.error("%s", unknown(command))

    def report_slurm(self) -> None:
        with self._lock:
            if job := self._allocation:
                ending = job.find_ending("") if job.refused and job.job else job.ending
                self._report(protocol.SlurmJob(job.job, job.granted, job.refused, ending, job.last_output))

    def close(self) -> None:
        """Returns once every process on the hosts has gone, and Slurm has its nodes back."""
        with self._lock:
            if early := self._early:
                early.start(lambda event: None)
                self.launchers[""] = early
                self._early = None
            self._closed = True
            launchers = dict(self.launchers)
        for host in launchers:
            self._stop(host)
        for launcher in launchers.values():
            launcher.join()
        if self._allocation:
            self._allocation.release()

    def _reply(self, id: str, request: protocol.RequestBody) -> None:
        try:
            value = self._answer(request)
        except (OptionError, OSError, UnknownMessageError) as error:
            value = error
        except Exception as error:
            _log.exception("the launcher failed")
            value = RuntimeError(repr(error))
        self._report(protocol.Reply(id, value))

    def _answer(self, request: protocol.RequestBody) -> object:
        match request:
            case protocol.StartHost():
                self._start(request)
            case protocol.AwaitExit(hosts):
                for host in self.launchers.keys() & set(hosts):
                    self.launchers[host].join()
                    del self.launchers[host]
            case protocol.GetLastOutput(host):
                return self.launchers[host].last_output if host in self.launchers else ""
            case protocol.OpenLifeline():
                self._open_lifeline(request)
            case protocol.Allocate(arguments):
                with self._lock:
                    self._allocation = None if self._closed else Allocation(list(arguments), self.report_slurm)
                self.report_slurm()
            case protocol.GetQueueState():
                return self._allocation.queue_state() if self._allocation else None
            case protocol.ListNodes():
                try:
                    return self._allocation.nodes() if self._allocation else None
                except SlurmError as error:
                    return str(error)
            case protocol.Resolve(name):
                with contextlib.suppress(OSError, ValueError):
                    return socket.gethostbyname(name)
                return name
            case _:
                raise unknown(request)
        return None

    def _start(self, request: protocol.StartHost) -> None:
        name = request.name
        options: Options = request.options
        launcher: HostLink
        if batch_node := options.host_named(name).batch_node:
            launcher = self._link_to(batch_node, options)
        elif request.node and self._allocation:
            launcher = SlurmLauncher(request.node, self._allocation, options)
        elif request.is_head:
            launcher = LocalLauncher(name, sys.executable, {})
        elif self._notebook and name == self._notebook.route.host:
            launcher = LocalLauncher(name, sys.executable, options.early_env)
        elif self._notebook:
            launcher = OnwardSshLauncher(name, options, self._notebook, self._folder)
        elif options.host_named(name).is_local:
            launcher = LocalLauncher(name, options.local_python(name), options.early_env)
        else:
            launcher = SshLauncher(Ssh.from_config(name, options.ssh_config), options)
        with self._lock:
            if not self._closed:
                launcher = self._early or launcher
                self._early = None
                launcher.seconds_for_handlers = options.seconds_for_handlers
                launcher.start(partial(self._on_event, request.host))
                self.launchers[request.host] = launcher

    def _link_to(self, node: BatchNode, options: Options) -> HostLink:
        if node.descriptor is None:
            return LocalLauncher(node.name, options.local_python(node.name), options.early_env)
        if node.descriptor in self._used_descriptors:
            raise OptionError(f"{node.name} was started by the job's scheduler, so nbdist cannot bring it back")
        self._used_descriptors.add(node.descriptor)
        return NodeLink(node.name, node.descriptor)

    def _on_event(self, host: str, event: protocol.HostEvent) -> None:
        if isinstance(event, protocol.Loss):
            self.report_slurm()  # the end of the job may be the cause
        self._report(protocol.FromHost(host, event))

    def _stop(self, host: str) -> None:
        with self._lock:
            if launcher := self.launchers.get(host):
                launcher.stop()
            if lifeline := self._lifelines.pop(host, None):
                lifeline.close()

    def _open_lifeline(self, request: protocol.OpenLifeline) -> None:
        with self._lock:
            self._lifelines[request.host] = lifeline = Lifeline(request.address, request.seconds)
            self.launchers[request.host].send(lifeline.invitation)
            if not self._watching:
                self._watching = True
                threading.Thread(target=self._watch_lifelines, daemon=True).start()

    def _watch_lifelines(self) -> None:
        while True:
            time.sleep(_SECONDS_BETWEEN_POLLS)
            with self._lock:
                called = {host: lifeline for host, lifeline in self._lifelines.items() if lifeline.accept()}
                health = {
                    host: protocol.LinkHealth(each.seconds_unanswered(), each.ending()) for host, each in called.items()
                }
            self._report(protocol.Lifelines(health))
