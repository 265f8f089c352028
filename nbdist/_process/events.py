"""Events with any number of subscribers. `_training/events.py` lists those that there are."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, TypeVar

from nbdist._process.log import logger

_Arguments = ParamSpec("_Arguments")
_Outcome = TypeVar("_Outcome")
_Result = TypeVar("_Result")

failures: dict[tuple[str, str | None], str] = {}
"""A notice for each subscriber that has raised, by its name and what it has put at risk."""


class Subscription:
    """A callback's place in an event. As a context manager, it is cancelled at the end of the block."""

    def __init__(self, event: _Subscribable[..., Any], callback: Callable[..., Any], at_risk: str | None) -> None:
        self.callback = callback
        self.at_risk = at_risk
        """What the user loses if the callback fails. An interceptor has None, since its errors are raised."""
        self._event = event

    @property
    def is_active(self) -> bool:
        return self in self._event.subscriptions

    def cancel(self) -> None:
        self._event.remove(self)

    def renew(self) -> None:
        self._event.add(self)

    def set_idle(self, is_idle: bool) -> None:
        """Say whether the callback would ignore the event for now. That is far cheaper than to cancel and renew."""
        self._event.is_idle = is_idle and len(self._event.subscriptions) == 1

    def note_failure(self, error: Exception) -> None:
        """Log the error, and keep a notice for the user. Call this while handling the error."""
        module = getattr(self.callback, "__module__", "")
        function = getattr(self.callback, "__name__", type(self.callback).__name__)
        name = f"{function} of {module}"
        logger.exception("The subscriber %s failed", name)
        notice = f"{self.at_risk}, because nbdist failed in {name} ({type(error).__name__}: {error})."
        failures.setdefault((name, self.at_risk), notice)

    def __enter__(self) -> Subscription:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


class _Subscribable(Generic[_Arguments, _Result]):
    def __init__(self) -> None:
        self.hook: Callable[[], AbstractContextManager[object]] | None = None
        """For an event that is costly to watch for: this is entered only while there are subscribers."""
        self.subscriptions: tuple[Subscription, ...] = ()
        """The interceptors, and then the rest. It is replaced and never changed, so that any thread can emit."""
        self.is_idle = False
        """Its only subscriber would ignore it, so a hook that runs very often may skip it."""
        self._hooked = contextlib.ExitStack()

    def subscribe(self, callback: Callable[_Arguments, _Result], at_risk: str) -> Subscription:
        """Have the callback watch the event. An Exception that it raises never reaches the user's code.

        The user is told instead, once, in a sentence that begins with `at_risk`, such as "Warnings may be missing".
        """
        subscription = Subscription(self, callback, at_risk)
        self.add(subscription)
        return subscription

    def intercept(self, callback: Callable[_Arguments, _Result]) -> Subscription:
        """Have the callback run before the subscribers. It may block, or raise to keep the thing from happening."""
        subscription = Subscription(self, callback, None)
        self.add(subscription)
        return subscription

    def add(self, subscription: Subscription) -> None:
        if subscription in self.subscriptions:
            return
        if self.hook and not self.subscriptions:
            self._hooked.enter_context(self.hook())
        self.is_idle = False
        together = (*self.subscriptions, subscription)
        self.subscriptions = tuple(sorted(together, key=lambda each: each.at_risk is not None))

    def remove(self, subscription: Subscription) -> None:
        self.subscriptions = tuple(each for each in self.subscriptions if each is not subscription)
        if not self.subscriptions:
            self._hooked.close()


class Event(_Subscribable[_Arguments, object]):
    """Something that happens at one moment."""

    def emit(self, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> None:
        for subscription in self.subscriptions:
            try:
                subscription.callback(*arguments, **named)
            except Exception as error:
                if subscription.at_risk is None:
                    raise
                subscription.note_failure(error)


class Span(_Subscribable[_Arguments, Callable[[_Outcome | None], object] | None], Generic[_Arguments, _Outcome]):
    """Something that takes a while. A callback is called at its start, and may return a function to call at its end."""

    def begin(self, *arguments: _Arguments.args, **named: _Arguments.kwargs) -> Ending[_Outcome]:
        ending: Ending[_Outcome] = Ending()
        for subscription in self.subscriptions:
            try:
                at_the_end = subscription.callback(*arguments, **named)
            except BaseException as error:
                if subscription.at_risk is None or not isinstance(error, Exception):
                    ending.end(None)
                    raise
                subscription.note_failure(error)
                continue
            if at_the_end is not None:
                ending.calls.append((subscription, at_the_end))
        return ending


class Ending(Generic[_Outcome]):
    """The functions that the subscribers of a span have returned."""

    def __init__(self) -> None:
        self.calls: list[tuple[Subscription, Callable[[_Outcome | None], object]]] = []

    def end(self, outcome: _Outcome | None) -> None:
        """Call them, the last one first. The outcome is None if the thing has failed, or has no result."""
        while self.calls:
            subscription, at_the_end = self.calls.pop()
            try:
                at_the_end(outcome)
            except BaseException as error:
                if subscription.at_risk is None or not isinstance(error, Exception):
                    self.end(None)
                    raise
                subscription.note_failure(error)
