"""The thread on which the views run."""

import threading
import time

from nbdist._views.display_loop import DisplayLoop, Throttle


def test_stopping_runs_what_is_scheduled_and_a_later_task_starts_anew():
    loop, ran = DisplayLoop(), []
    throttle = Throttle(lambda: ran.append(threading.current_thread()), gap=0.05)
    for _ in range(2):
        loop.call(lambda: throttle.schedule(time.monotonic() + 60))
        loop.call(lambda: throttle.schedule(time.monotonic() + 0.05))
        loop.stop()
    assert [thread.is_alive() for thread in ran] == [False, False]


def test_a_task_that_fails_does_not_stop_the_next(capsys):
    loop, ran = DisplayLoop(), []
    loop.call(lambda: 1 / 0)
    loop.call_and_wait(lambda: ran.append(1))
    loop.stop()
    assert ran == [1]
    assert "ZeroDivisionError" in capsys.readouterr().err
