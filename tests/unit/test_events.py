"""Events and their subscribers."""

import contextlib

import pytest

from nbdist._process import events as plumbing
from nbdist._process.events import Event, Span
from nbdist._training import events


@pytest.fixture(autouse=True)
def failures(monkeypatch):
    monkeypatch.setattr(plumbing, "failures", {})
    return plumbing.failures


def raising(error):
    def broken(*arguments):
        raise error

    return broken


def test_interceptors_come_first_and_the_rest_in_their_order():
    event, seen = Event(), []
    event.subscribe(lambda x: seen.append(("first", x)), "")
    event.intercept(lambda x: seen.append(("interceptor", x)))
    event.subscribe(lambda x: seen.append(("second", x)), "")
    event.emit(1)
    assert seen == [("interceptor", 1), ("first", 1), ("second", 1)]


@pytest.mark.parametrize("kind", [Event, Span])
def test_a_subscribers_error_spares_the_user_and_the_other_subscribers(kind, failures):
    event, seen = kind(), []
    event.subscribe(raising(ValueError("oops")), "Warnings may be missing")
    event.subscribe(seen.append, "")
    for number in (1, 2):
        event.emit(number) if kind is Event else event.begin(number)
    (notice,) = failures.values()
    assert seen == [1, 2]
    assert notice.startswith("Warnings may be missing, because") and "ValueError: oops" in notice


def test_each_failing_subscriber_is_told_of(failures):
    event = Event()
    for at_risk in ("One thing", "Another"):
        event.subscribe(raising(ValueError()), at_risk)
    event.emit()
    assert [notice.partition(",")[0] for notice in failures.values()] == ["One thing", "Another"]


@pytest.mark.parametrize(("intercepts", "error"), [(True, ValueError()), (False, KeyboardInterrupt())])
def test_what_does_reach_the_user(intercepts, error, failures):
    event = Event()
    event.intercept(raising(error)) if intercepts else event.subscribe(raising(error), "")
    with pytest.raises(type(error)):
        event.emit()
    assert failures == {}


def test_a_span_ends_in_reverse_order_whatever_raises():
    span, seen = Span(), []
    span.intercept(lambda: lambda outcome: seen.append(("outer", outcome)))
    span.intercept(lambda: None)
    span.intercept(lambda: lambda outcome: seen.append(("inner", outcome)))
    span.begin().end("output")
    assert seen == [("inner", "output"), ("outer", "output")]

    for broken in (raising(ValueError()), lambda: raising(ValueError())):
        seen.clear()
        with span.intercept(broken), pytest.raises(ValueError):
            span.begin().end("output")
        assert seen == [("inner", None), ("outer", None)]


def test_a_costly_hook_is_in_place_only_while_there_are_subscribers():
    event, seen = Event(), []

    @contextlib.contextmanager
    def hook():
        seen.append("on")
        yield
        seen.append("off")

    event.hook = hook
    first, second = event.intercept(print), event.intercept(print)
    first.cancel()
    first.cancel()
    assert seen == ["on"]
    second.cancel()
    second.renew()
    second.renew()
    assert seen == ["on", "off", "on"] and event.subscriptions == (second,)


def test_a_cells_subscriptions_rest_during_a_pause_and_end_with_the_cell():
    event, seen = Event(), []
    events.until_the_cell_ends(event.subscribe(lambda when: seen.append(("paused cell", when)), ""))
    events.until_the_cell_ends(event.subscribe(lambda when: seen.append(("cancelled", when)), "")).cancel()
    with events.cell_set_aside():
        events.until_the_cell_ends(event.subscribe(lambda when: seen.append(("inner cell", when)), ""))
        event.emit("pause")
        events.cancel_the_cells_subscriptions()
    event.emit("resumed")
    events.cancel_the_cells_subscriptions()
    event.emit("ended")
    assert seen == [("inner cell", "pause"), ("paused cell", "resumed")]
