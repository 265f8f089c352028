"""The leading command of a batch job: it gathers the nodes, and then connects each to the pool's launcher."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from nbdist._launch.nodes import calling, secret
from nbdist._launch.nodes.channel import Keys, Server
from nbdist._launch.nodes.rendezvous import Reminder, Rendezvous, StartFailed, noun_for
from nbdist._launch.nodes.roll import LEADER, Misfit, Roll
from nbdist._protocol import nodes
from nbdist._protocol.launcher import Loss
from nbdist._protocol.nodes import BatchNode, Greeting, Hello
from nbdist._transport.message_socket import MessageSocket

_SECONDS_BETWEEN_LOOKS = 0.25
_SECONDS_BETWEEN_CALLS_TO_A_RIVAL = 1.0
_SECONDS_FOR_LATECOMERS = 3.0
_SECONDS_TO_SAY_GOODBYE = 3.0
_SECONDS_BETWEEN_LOOKS_FOR_GOODBYES = 0.02
_MAX_NOTES = 8


class Leader:
    def __init__(
        self, rendezvous: Rendezvous, hello: Hello, greeting: Greeting, keys: Keys, seconds_of_outage: float
    ) -> None:
        """Listen at the job's port, or raise OSError."""
        self.on_signal: Callable[[str, str], None] = lambda node, name: None
        """Called on another thread, when a node has received a signal that ends the job."""
        self.has_lost_a_node = False
        """Since the nodes were last gathered."""
        self._rendezvous = rendezvous
        self._greeting = greeting
        self._keys = keys
        self._seconds_of_outage = seconds_of_outage
        self._noun = noun_for(hello)
        self._roll = Roll(hello)
        self._changed = threading.Condition()
        self._is_gathering = False
        self._has_ended = False
        self._awaits_replacements = False
        self._failure = hello.problem
        self._notes: dict[str, bool] = {}
        """What has happened while gathering, each with whether it has been said."""
        self._callers: set[bytes] = set()
        self._heard_from = 1
        """How many of the job's commands have called, with this one."""
        self._waiting: dict[bytes, Greeting] = {}
        """Those that have called at a time when they could not be admitted."""
        self._links: dict[bytes, MessageSocket] = {}
        """To the launcher, for each node that runs a keeper."""
        self._server = Server(rendezvous.address_to_listen_on, rendezvous.port, keys, seconds_of_outage)
        self._server.start(self._on_message)

    @contextlib.contextmanager
    def gathered(
        self, say: Callable[[str], None], awaits_replacements: bool, why_give_up: Callable[[], str]
    ) -> Iterator[tuple[BatchNode, ...]]:
        """Wait until all nodes have come, or raise `StartFailed`. The pool must be started inside the block.

        With `awaits_replacements`, a node that leaves meanwhile does not end the job. Any text from `why_give_up` does.
        """
        with contextlib.ExitStack() as launchers_ends:
            with self._changed:
                self._awaits_replacements = awaits_replacements
                self._gather(say, why_give_up)
                gathered = self._start_keepers(launchers_ends)
            yield gathered

    def tell_all(self, message: nodes.Say | nodes.Attempt | nodes.LeaderFinished) -> None:
        with self._changed:
            for peer in self._roll.present.keys() - {LEADER}:
                self._server.send(peer, message)

    def end(self, status: int, by_rank: Sequence[int] = ()) -> None:
        """Have every node exit with this status, or each task of `nbdist wrap` with its own in `by_rank`."""
        with self._changed:
            self._has_ended = True
            self._server.seconds_between_pings = _SECONDS_BETWEEN_LOOKS_FOR_GOODBYES
            for peer, hello in self._roll.present.items():
                if peer != LEADER:
                    self._server.send(peer, nodes.End(by_rank[hello.number or 0] if by_rank else status))
            if self._failure:  # a node that finds nobody here would wait for minutes
                self._changed.wait_for(lambda: self._heard_from >= self._rendezvous.size, _SECONDS_FOR_LATECOMERS)
            self._changed.wait_for(lambda: self._callers <= self._waiting.keys(), _SECONDS_TO_SAY_GOODBYE)
        self._server.close()

    # Gathering

    def _gather(self, say: Callable[[str], None], why_give_up: Callable[[], str]) -> None:
        began = time.monotonic()
        reminder = Reminder(began)
        self._is_gathering = True
        if self.has_lost_a_node:  # a caller in the middle of the last attempt has nothing to do with this wait
            self._server.has_met_other_keys = False
        try:
            for peer in list(self._waiting):
                self._on_greeting(peer, self._waiting.pop(peer))
            if self._rendezvous.number == 0 and not self.has_lost_a_node:
                threading.Thread(target=self._look_for_a_rival, name="nbdist-rival", daemon=True).start()
            while not (self._failure or self._roll.is_complete):
                self._say_notes(say)
                now = time.monotonic()
                if now - began > self._rendezvous.seconds:
                    waited = f"after {self._rendezvous.seconds:g} s at {self._rendezvous.endpoint}"
                    self._failure = f"{waited}, only {self._roll.describe()}"
                elif reminder.is_due(self._roll.describe(), now):
                    say(f"nbdist: waiting at {self._rendezvous.describe_place_of_waiting()}. {self._roll.describe()}.")
                self._changed.wait(_SECONDS_BETWEEN_LOOKS)
                self._failure = self._failure or why_give_up()
        finally:
            self._is_gathering = False
        if self._failure:
            raise StartFailed(self._failure)

    def _say_notes(self, say: Callable[[str], None]) -> None:
        if self._server.has_met_other_keys:  # it may be a stranger, who must not be able to end the job
            self._note(f"a caller had another secret, and was turned away. Was it one of this job's? {secret.ADVICE}")
        for note, was_said in self._notes.items():
            if not was_said:
                self._notes[note] = True
                say(f"nbdist: {note}.")

    def _note(self, text: str) -> None:
        """Only a wait for nodes is explained. A note from the middle of a job would be said at its next restart."""
        if len(self._notes) < _MAX_NOTES and not self._roll.is_complete:
            self._notes.setdefault(text, False)

    def _on_greeting(self, peer: bytes, greeting: Greeting) -> None:
        rendezvous = self._rendezvous
        if greeting.token == self._greeting.token:
            self._server.send(peer, nodes.Refused(""))
        elif greeting.job != rendezvous.job:
            self._note(f"{greeting.hostname} has called for the job {greeting.job!r}, but this is {rendezvous.job!r}")
            reason = (
                f"{rendezvous.endpoint} serves the job {rendezvous.job!r}, and this is {greeting.job!r}. Give the "
                f"{self._noun}s of one job the same --rdzv-id, and each job its own {rendezvous.port_option}"
            )
            self._server.send(peer, nodes.Refused(reason))
        elif self._failure:
            self._heard_from += 1
            self._server.send(peer, nodes.Refused(self._failure))
        elif self._roll.is_complete and not self._has_ended:
            reason = (
                f"the job at {rendezvous.endpoint} has all its {rendezvous.size} {self._noun}s already. If this is "
                f"another job, give it its own {rendezvous.port_option}"
            )
            self._server.send(peer, nodes.Refused(reason))
        elif self._is_gathering:
            self._admit(peer, greeting)
        else:
            self._waiting[peer] = greeting

    def _admit(self, peer: bytes, greeting: Greeting) -> None:
        self._heard_from += 1
        try:
            self._roll.admit(peer, greeting)
        except Misfit as misfit:
            self._failure = str(misfit)
            self._server.send(peer, nodes.Refused(self._failure))
        else:
            self._server.send(peer, nodes.Admitted(self._roll.name(LEADER)))

    def _look_for_a_rival(self) -> None:
        """Call the job's address, if that may be another machine. A second node 0 would otherwise wait in vain."""
        while self._is_gathering and not self._rendezvous.names_this_machine():
            try:
                client = calling.call(self._rendezvous, self._keys, self._seconds_of_outage)
            except (calling.NotYet, StartFailed):  # the other nodes report these
                time.sleep(_SECONDS_BETWEEN_CALLS_TO_A_RIVAL)
                continue
            answered = threading.Event()

            def on_answer(answer: object, answered: threading.Event = answered) -> None:
                with self._changed:
                    if isinstance(answer, nodes.Refused) and self._is_gathering:
                        self._failure = self._failure or answer.reason
                answered.set()

            with contextlib.closing(client):
                client.start(on_answer)
                client.send(self._greeting)
                answered.wait(self._rendezvous.seconds)
            return

    # Serving

    def _start_keepers(self, launchers_ends: contextlib.ExitStack) -> tuple[BatchNode, ...]:
        self.has_lost_a_node = False
        gathered: list[BatchNode] = []
        first_rank = 0
        own_network = self._roll.present[LEADER].node.network
        for peer in self._roll.number_all():
            node = self._roll.present[peer].node
            is_beside = node.network == own_network
            node = dataclasses.replace(node, name=self._roll.name(peer), is_beside_the_leader=is_beside)
            if peer != LEADER:
                ours, theirs = socket.socketpair()
                node = dataclasses.replace(node, descriptor=launchers_ends.enter_context(theirs).fileno())
                self._links[peer] = link = MessageSocket(ours)
                self._server.send(peer, nodes.StartKeeper(node.name, first_rank))
                threading.Thread(target=self._pass_commands_on, args=(peer, link), daemon=True).start()
            gathered.append(node)
            first_rank += node.count
        return tuple(gathered)

    def _pass_commands_on(self, peer: bytes, link: MessageSocket) -> None:
        with contextlib.closing(link), contextlib.suppress(EOFError):
            while True:
                self._server.send(peer, link.receive())
        with self._changed:
            if self._links.get(peer) is link:  # the launcher has ended
                self._server.send(peer, nodes.StopKeeper())

    def _on_message(self, peer: bytes, message: object) -> None:
        with self._changed:
            match message:
                case Greeting():
                    self._callers.add(peer)
                    self._on_greeting(peer, message)
                case nodes.Gone():
                    self._on_gone(peer)
                case nodes.Signalled(name):
                    if peer in self._roll.present:
                        self.on_signal(self._roll.name(peer), name)
                case Loss():
                    self._lose(peer, message)
                case _:
                    if link := self._links.get(peer):
                        link.send(message)
                    return
            self._changed.notify_all()

    def _on_gone(self, peer: bytes) -> None:
        self._callers.discard(peer)
        self._waiting.pop(peer, None)
        if peer not in self._roll.present:
            return
        name = self._roll.name(peer)
        self._roll.remove(peer)
        self._lose(peer, Loss(f"{name} has left the job or cannot be reached"))
        if self._is_gathering and self._awaits_replacements:
            self._note(f"{name} has left before the start, and another may take its place")
        elif self._is_gathering:
            self._failure = self._failure or f"{name} has left before the start. Its own log may say why"

    def _lose(self, peer: bytes, loss: Loss) -> None:
        if link := self._links.pop(peer, None):
            self.has_lost_a_node = True
            link.send(loss)
