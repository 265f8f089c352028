"""The client's handle on a request. A KeyboardInterrupt during the wait only asks the job to stop."""

from __future__ import annotations

import contextlib
import dataclasses
import getpass
import logging
import queue
import sys
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from nbdist._client.replay import show
from nbdist._errors import DistributedError, OptionError, error_for
from nbdist._protocol import clients
from nbdist._protocol.listener import Listener

_T = TypeVar("_T")

_log = logging.getLogger(__name__)


class Sender(Protocol):
    @property
    def is_cut_off(self) -> bool: ...

    def send(self, message: clients.FromClient) -> None: ...


class JobHandle(Generic[_T]):
    def __init__(
        self,
        sender: Sender,
        id: str,
        request: clients.Request | None,
        listener: Listener | None = None,
        conclude: Callable[[clients.Finished], _T] = lambda finished: finished.value,
        on_data: Callable[[object], None] = lambda body: None,
        on_failure: Callable[[DistributedError], None] = lambda error: None,
        after: int = 0,
    ) -> None:
        """Without a request, the handle follows a running job. The callbacks run on the connection's thread."""
        self.id = id
        self.listener = listener or Listener()
        self.is_displayed = listener is not None
        self.is_followed = request is None
        self.outlives_interrupts = self.is_followed
        """Whether a KeyboardInterrupt ends only the waiting. Jupyter also sends one before it restarts a kernel."""
        self.can_be_stopped = True
        self.accepted = self.done = self.stop_requested = False
        self.error: BaseException | None = None
        self._sender = sender
        self._request = request
        self._is_query = request is not None and not isinstance(request, clients.JobRequest)
        self._conclude = conclude
        self._on_data = on_data
        self._on_failure = on_failure
        self._last_event = after
        self._question: clients.Question | None = None
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()

    def submission(self) -> clients.Submit:
        return clients.Submit(self.id, self._request, self._last_event)

    def stop(self) -> None:
        self.stop_requested = True
        self._sender.send(clients.Stop(self.id))

    def pause(self) -> None:
        self._sender.send(clients.SetPaused(self.id, True))

    def resume(self) -> None:
        self._sender.send(clients.SetPaused(self.id, False))

    def result(self, before_a_question: Callable[[], None] = lambda: None) -> _T:
        """Wait for the end. Meanwhile put the ranks' questions to the user, which only this thread can do."""
        self._wait(lambda: self.done, before_a_question)
        if self.error is not None:
            raise self.error
        return self._value

    def take_result(self) -> _T:
        """As `result`, but drop the handle's reference to the value, which may be large."""
        value = self.result()
        del self._value
        return value

    def await_acceptance(self) -> None:
        """Raises if the coordinator refuses the job."""
        self._wait(lambda: self.accepted or self.done)
        if self.error is not None and not self.accepted:
            raise self.error

    def await_end(self) -> None:
        self._wait(lambda: self.done)

    def on_event(self, event: clients.Event) -> None:
        if 0 < event.number <= self._last_event:
            return
        self._last_event = event.number or self._last_event
        body = event.body
        match body:
            case clients.Began():
                self.accepted = True
                self._request = None
                self._news.put(None)
            case clients.Question():
                self._question = body
                self._news.put(None)
            case clients.Finished():
                self.finish(body)
            case clients.Packed() | clients.Chunk():
                self._on_data(body)
                if isinstance(body, clients.Chunk):
                    self._sender.send(clients.ChunkReceived(self.id))
            case _:
                try:
                    show(body, self.listener)
                except Exception:  # a fault in a view must not cost the connection
                    _log.exception("nbdist could not show a message of the pool")

    def finish(self, finished: clients.Finished) -> None:
        if self.done:
            return
        report = finished.report
        self._request = None
        try:
            if finished.error is not None:
                raise self._explained(finished)
            self._value = self._conclude(finished)
        except DistributedError as error:
            report = error.report
            error.shown = self.listener.shows_faults
            self.error = error.with_traceback(None)
            self._on_failure(error)
        except BaseException as error:
            self.error = error.with_traceback(None) if error is finished.error else error
        try:
            self.listener.finish(report)
        finally:
            self._conclude = self._on_data = _do_nothing  # the callbacks may hold a transfer's data
            self.done = True
            self._news.put(None)

    def _explained(self, finished: clients.Finished) -> BaseException:
        error = finished.error
        assert error is not None
        if type(error) is KeyboardInterrupt and not self.stop_requested:
            return OptionError("that was stopped by another client, or by a lost connection. Run it again")
        advice = _advice_on_names(finished.undefined)
        if isinstance(error, DistributedError) and advice:
            return error_for(dataclasses.replace(error.report, advice=[*error.report.advice, *advice]))
        return error

    def _wait(self, condition: Callable[[], bool], before_a_question: Callable[[], None] | None = None) -> None:
        """Wait for the condition. The ranks' questions are asked only if `before_a_question` is given."""
        while not condition():
            try:
                while not condition():
                    question = self._question
                    if before_a_question and question and not self.stop_requested:
                        self._question = None
                        before_a_question()
                        self._ask(question)
                    with contextlib.suppress(queue.Empty):
                        self._news.get(timeout=0.05)
                    if self._is_query and self._sender.is_cut_off:
                        raise OptionError(
                            "the pool does not answer. Its ranks go on, and nbdist keeps trying to reach it"
                        )
            except KeyboardInterrupt:
                if self._is_query:
                    raise
                if self.outlives_interrupts and not self.stop_requested:
                    fate = "The cell goes on: %dist_interrupt stops it" if self.can_be_stopped else "The job goes on"
                    raise OptionError(f"no longer waiting. {fate}") from None
                self.stop()
                if self._sender.is_cut_off:
                    self._request = None  # a request that never arrived must not run after a reconnection
                    raise OptionError("the pool does not answer. The cell is stopped as soon as it does") from None

    def _ask(self, question: clients.Question) -> None:
        self.listener.flush()
        try:
            text = (getpass.getpass if question.is_secret else input)(question.text)
        except (NotImplementedError, EOFError, OSError):  # ipykernel raises the first when there is no input box
            text = None
        except KeyboardInterrupt:
            if self.outlives_interrupts:
                self._question = question  # the rank goes on waiting, so the next wait must ask again
            raise
        self._sender.send(clients.Answer(question.id, text))


def _do_nothing(_: object) -> Any:
    return None


def _advice_on_names(undefined: tuple[str, ...]) -> list[str]:
    namespace = vars(sys.modules["__main__"])
    return [
        f"`{name}` is a module imported in the notebook: import it in a distributed cell too."
        if isinstance(namespace[name], type(sys))
        else f"`{name}` exists in the notebook, but not on the ranks. Copy it with: %dist_push {name}"
        for name in undefined
        if name in namespace
    ]
