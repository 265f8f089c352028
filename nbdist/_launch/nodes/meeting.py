"""Finds this command's part in a batch job: it leads, or the leader admits it."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import pickle
import queue
import secrets
import time
from collections.abc import Callable

from nbdist._errors import OptionError
from nbdist._launch.nodes import calling
from nbdist._launch.nodes.channel import Client, Keys
from nbdist._launch.nodes.leader import Leader
from nbdist._launch.nodes.rendezvous import Reminder, Rendezvous, StartFailed, noun_for, seconds_of_outage
from nbdist._launch.nodes.secret import read_secret
from nbdist._machine.limits import raise_file_limit
from nbdist._protocol import nodes
from nbdist._version import VERSION

_MIN_SECONDS_BETWEEN_CALLS = 0.05
_MAX_SECONDS_BETWEEN_CALLS = 1.0
_SECONDS_FOR_AN_EXCUSE = 3.0


class Membership:
    """A node's channel to its leader."""

    def __init__(self, client: Client) -> None:
        self.leader = ""
        """The leader's name, once it has admitted this node."""
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.send = client.send
        self.close = client.close
        client.start(self.inbox.put)


def excuse(rendezvous: Rendezvous, node: nodes.BatchNode, problem: str) -> None:
    """Tell the nodes that come within a moment that this one cannot take part. They would wait for minutes."""
    briefly = dataclasses.replace(rendezvous, seconds=_SECONDS_FOR_AN_EXCUSE)
    with contextlib.suppress(StartFailed, OptionError):  # the leader's answer, or there is no way to reach it
        part = meet(briefly, node, _SECONDS_FOR_AN_EXCUSE, lambda text: None, f"on {node.hostname}, {problem}")
        if isinstance(part, Leader):
            part.end(1)


def meet(
    rendezvous: Rendezvous, node: nodes.BatchNode, host_timeout: float, say: Callable[[str], None], problem: str = ""
) -> Leader | Membership:
    """Try until the rendezvous's time is up, since nodes start in any order. Raises `StartFailed`."""
    keys = Keys(read_secret())
    outage = seconds_of_outage(host_timeout)
    hello = nodes.Hello(rendezvous.size, rendezvous.number, node, problem)
    greeting = nodes.Greeting(VERSION, rendezvous.job, node.hostname, secrets.token_hex(16), pickle.dumps(hello))
    waiting = _Waiting(rendezvous, f"{noun_for(hello)} 0", say)
    while True:
        obstacle = ""
        if rendezvous.may_lead():
            raise_file_limit()  # there is a descriptor for each node, and for each stranger's connection
            try:
                return Leader(rendezvous, hello, greeting, keys, outage)
            except OSError as error:
                obstacle = _explain_failure_to_listen(rendezvous, error)
        try:
            return _ask_to_join(calling.call(rendezvous, keys, outage), greeting, waiting)
        except calling.NotYet as why:
            waiting.go_on(obstacle or str(why))
            time.sleep(waiting.pause)


class _Waiting:
    def __init__(self, rendezvous: Rendezvous, leader: str, say: Callable[[str], None]) -> None:
        self._rendezvous = rendezvous
        self._leader = leader
        self._say = say
        self._began = time.monotonic()
        self._reminder = Reminder(self._began)

    @property
    def pause(self) -> float:
        """The seconds until the next call: a tenth of the wait so far."""
        seconds = (time.monotonic() - self._began) / 10
        return min(max(seconds, _MIN_SECONDS_BETWEEN_CALLS), _MAX_SECONDS_BETWEEN_CALLS)

    def go_on(self, why: str) -> None:
        """Log the reason now and then, and raise `StartFailed` once the time is up."""
        now = time.monotonic()
        if now - self._began > self._rendezvous.seconds:
            raise StartFailed(f"{self._leader} has not come within {self._rendezvous.seconds:g} s: {why}")
        if self._reminder.is_due(why, now):
            self._say(f"nbdist: waiting for {self._leader}: {why}.")


def _explain_failure_to_listen(rendezvous: Rendezvous, error: OSError) -> str:
    """A port in use is no failure yet: the leader may be another command on this machine. A call will tell."""
    if error.errno == errno.EADDRINUSE:
        return f"port {rendezvous.port} is in use on this machine"
    raise StartFailed(f"cannot listen on port {rendezvous.port} ({error.strerror}). Change {rendezvous.port_option}")


def _ask_to_join(client: Client, greeting: nodes.Greeting, waiting: _Waiting) -> Membership:
    membership = Membership(client)
    try:
        membership.send(greeting)
        while not membership.leader:
            try:
                answer = membership.inbox.get(timeout=_MAX_SECONDS_BETWEEN_CALLS)
            except queue.Empty:
                waiting.go_on("it is still ending an earlier attempt")
                continue
            if isinstance(answer, nodes.Refused):
                raise StartFailed(answer.reason)
            if not isinstance(answer, nodes.Admitted):
                raise calling.NotYet("it has ended an earlier attempt, and has not come back")
            membership.leader = answer.leader
    except BaseException:
        membership.close()
        raise
    return membership
