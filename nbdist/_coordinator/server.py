"""The coordinator's process: it feeds the state machine from its sockets, and carries out the commands."""

from __future__ import annotations

import contextlib
import importlib
import logging
import math
import os
import queue
import secrets
import shutil
import signal
import socket
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import zmq

from nbdist._coordinator.core import ClientLeft, Coordinator, Event, FromClient
from nbdist._coordinator.eventlog import EventLog
from nbdist._coordinator.loop import Command, ConnectToEngines, Log, ToRank
from nbdist._launch import logout, logs
from nbdist._protocol import clients, launcher
from nbdist._protocol.hosts import Beat, Keys
from nbdist._transport.message_socket import MessageSocket, encode

if TYPE_CHECKING:
    from nbdist._transport.engines import EngineClient

_MAX_BACKLOG_BYTES = 256 << 20
_SECONDS_UNTIL_A_SILENT_CLIENT_IS_DROPPED = 300
_JOBS_FOLLOWED = 8

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Client:
    channel: MessageSocket
    id: str = ""
    jobs: dict[str, None] = field(default_factory=dict)
    """The ids of the jobs that it follows, oldest first."""


@dataclass(frozen=True)
class _Received:
    client: _Client
    message: clients.FromClient | None
    """None once the connection has ended."""


class Server:
    def __init__(self, to_launcher: socket.socket, listener: socket.socket, folder: str) -> None:
        self._launcher = MessageSocket(to_launcher)
        self._listener = listener
        self._folder = folder
        self._inbox: queue.SimpleQueue[launcher.Event | _Received] = queue.SimpleQueue()
        self._clients: dict[str, _Client] = {}
        self._askers: dict[str, list[_Client]] = {}
        self._questions: dict[str, clients.Question] = {}
        """The unanswered questions, by job."""
        self._events = EventLog(time.time_ns())  # the numbers go on from those of an earlier coordinator
        self._engines: EngineClient | None = None
        keys = Keys(secrets.token_hex(32), *(key.decode() for key in zmq.curve_keypair()))
        setup: launcher.Setup = self._launcher.receive()
        self._core = Coordinator(setup, keys, secrets.token_hex(12), time.monotonic())
        warning = logout.warning() if setup.options.keep and not setup.inheritance else ""
        if warning:
            self._core.pool.notes.append(warning)
        if setup.inheritance and setup.inheritance.events:
            self._launcher.send(launcher.OutputHandled(setup.inheritance.events[-1].number))

    def run(self) -> NoReturn:
        # The engines' client is slow to import, so it is loaded now, while the supervisors import torch.
        for task in (self._read_launcher, self._accept, partial(importlib.import_module, "nbdist._transport.engines")):
            threading.Thread(target=task, daemon=True).start()
        next_beat = -math.inf
        while True:
            self._serve(min(self._core.next_wake, next_beat))
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + clients.SECONDS_BETWEEN_BEATS
                for channel in (self._launcher, *(client.channel for client in self._clients.values())):
                    channel.send(Beat())

    def _serve(self, until: float) -> None:
        arrived: list[launcher.Event | _Received] = []
        with contextlib.suppress(queue.Empty):
            arrived.append(self._inbox.get(timeout=max(0.0, until - time.monotonic())))
        arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
        events: list[Event] = []
        for each in arrived:
            if not isinstance(each, _Received):
                events.append(each)
            elif event := self._on_client(each.client, each.message):
                events.append(event)
        for command in self._core.handle(events, time.monotonic()):
            self._obey(command)
        output = [each for each in arrived if isinstance(each, launcher.FromHost) and each.is_output]
        if output:
            self._launcher.send(launcher.OutputHandled(output[-1].number))

    def _on_client(self, client: _Client, message: clients.FromClient | None) -> Event | None:
        """Do the server's part, and return the event for the state machine, if this is one."""
        match message:
            case clients.Hello(id):
                if earlier := self._clients.get(id):
                    earlier.channel.hang_up()
                client.id = id
                self._clients[id] = client
            case None if self._clients.get(client.id) is client:
                del self._clients[client.id]
                return ClientLeft(client.id)
            case None | Beat():
                return None
            case clients.Seen(numbers):
                self._events.mark_seen(numbers)
                return None
            case clients.Submit(id, clients.ReadLog(only_unseen)):
                events = self._events.unseen() if only_unseen else list(self._events.everything())
                client.channel.send(clients.Event(id, clients.Finished(events)))
                return None
            case clients.Submit(id, request, after):
                self._askers.setdefault(id, []).append(client)
                if request is None or isinstance(request, clients.JobRequest):
                    self._follow(client, id, after)
            case clients.Answer(question):
                self._questions = {job: open for job, open in self._questions.items() if open.id != question}
        return FromClient(client.id, message)

    def _follow(self, client: _Client, id: str, after: int) -> None:
        running = [job.id for job in self._core.pool.jobs if job.id in client.jobs]
        client.jobs = dict.fromkeys([*running, *[*client.jobs, id][-_JOBS_FOLLOWED:]])
        for event in self._events.of_job(id, after):
            client.channel.send(event)
        if question := self._questions.get(id):
            client.channel.send(clients.Event(id, question))

    def _obey(self, command: Command) -> None:
        match command:
            case ToRank(id, identity, request, buffers, on_control):
                assert self._engines is not None
                self._engines.send(id, identity, request, buffers, on_control)
            case clients.Event():
                self._publish(command)
            case launcher.Reply(id, body):
                for asker in self._askers.pop(id, ()):
                    asker.channel.send(clients.Event(id, body))
            case clients.PoolInfo():
                for client in self._clients.values():
                    client.channel.send(command)
            case Log(text):
                _log.info(text)
            case ConnectToEngines(services, keys):
                from nbdist._transport.engines import EngineClient

                self._engines = EngineClient(services, keys, self._inbox.put)
            case _:
                self._tell_launcher(command)

    def _tell_launcher(self, command: launcher.Command) -> None:
        self._launcher.send(command)
        self._launcher.flush()  # a checkpoint must be safe before the next command is carried out

    def _publish(self, event: clients.Event) -> None:
        if not event.id:
            return
        event = self._events.stamp(event)
        frames = encode(event)
        self._events.add(event, sum(map(len, frames)))
        if isinstance(event.body, clients.Began):
            self._askers.pop(event.id, None)
        elif isinstance(event.body, clients.Question):
            self._questions[event.id] = event.body
        elif isinstance(event.body, clients.Finished):
            self._questions.pop(event.id, None)
        for client in self._clients.values():
            if client.channel.backlog > _MAX_BACKLOG_BYTES:  # it catches up from the log when it connects again
                client.channel.hang_up()
            elif event.id in client.jobs:
                client.channel.send_frames(frames)

    def _read_launcher(self) -> NoReturn:
        with contextlib.suppress(EOFError):
            while True:
                self._inbox.put(self._launcher.receive())
        _log.error("the launcher has gone, and the ranks with it")
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def _accept(self) -> NoReturn:
        while True:
            client = _Client(MessageSocket(self._listener.accept()[0]))
            threading.Thread(target=self._read_client, args=(client,), daemon=True).start()

    def _read_client(self, client: _Client) -> None:
        client.channel.notice_silence(_SECONDS_UNTIL_A_SILENT_CLIENT_IS_DROPPED)
        try:
            while True:
                message = client.channel.receive(on_silence=client.channel.hang_up)
                self._inbox.put(_Received(client, message))
        except EOFError:
            pass
        finally:
            self._inbox.put(_Received(client, None))
            client.channel.close()


def main(to_launcher: int, listener: int, folder: str, log_file: str) -> NoReturn:
    # A scheduler signals every process. The launcher tells us of it, and ends this process when all is done.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    logs.write_to(log_file)
    Server(socket.socket(fileno=to_launcher), socket.socket(fileno=listener), folder).run()
