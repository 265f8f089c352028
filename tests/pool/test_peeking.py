"""Looking at a running cell without stopping it: `%dist_peek` and `--watch`."""

import math

import pytest

import nbdist
from nbdist._protocol.requests import Observe
from support import PATIENCE, wait_until
from support.live import (
    WRAPPERS,
    await_progress,
    check_curves,
    check_curves_from_a_helper,
    check_looks_leave_the_run_alone,
    train,
)

STALLED = """
import threading, time, weakref
model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(2).to(device))
go, total = threading.Event(), torch.ones(1, device=device)
def work(step):
    global alive
    activation = torch.full([2], float(rank))
    alive = weakref.ref(activation)
    while rank and not go.wait(0.01):
        pass
    dist.all_reduce(total)
    del activation
    return alive() is None
work(5)
"""


def test_a_peek_sees_locals_beside_a_collective_and_disturbs_nothing(warm_pool):
    session = warm_pool(2)
    session.submit(STALLED, timeout=PATIENCE)
    wait_until(
        lambda: (
            [row.state for row in session.status()] == ["waiting", "running"]
            and session.ranks_that_define("alive") == [0, 1]
        )
    )
    assert [each.tolist() for each in session.peek("activation + step")] == [[5, 5], [6, 6]]
    assert session.peek("[step * n for n in range(3)]", 0) == [0, 5, 10]
    refused = [
        "dist.barrier()",
        "dist.new_group([0])",
        "torch.nn.parallel.DistributedDataParallel(model.module)",
        "dist.isend(total, 1 - rank)",
        "dist.group.WORLD.allreduce([total])",
    ]
    for expression in refused:
        with pytest.raises(nbdist.RankError, match="would communicate"):
            session.peek(expression)
    with pytest.raises(nbdist.RankError, match=r"on ranks? 0.*(there was no answer|given up)"):
        session.peek("threading.Event().wait() if rank else sum(1 for _ in iter(int, 1))")
    assert session.peek("model(torch.ones(2, 2)).shape") == [(2, 2)] * 2
    assert session.peek("model.module.num_batches_tracked.item()") == [0, 0]
    with pytest.raises(nbdist.RankError, match="on rank 0, ZeroDivisionError"):
        session.peek("1 / rank")
    session.peek("go.set()")
    assert session.wait().results == {0: "True", 1: "True"}
    assert session.pull("total.item()") == [2, 2]
    with pytest.raises(nbdist.HangError):  # the threads that were given up could never post an operation
        session.run("if rank: dist.barrier()", timeout=PATIENCE)


def test_a_peek_never_reads_what_fsdp_is_freeing(warm_pool):
    train(session := warm_pool(2), "FSDP2")
    tensors = "(t for p in model.parameters() for t in (p, p.grad) if t is not None)"
    everything = f"[getattr(t, '_local_tensor', t).sum().item() for t in {tensors}]"
    for _ in range(50):
        try:
            assert all(map(math.isfinite, session.peek(everything, 0)))
        except nbdist.RankError as error:
            assert "has freed" in str(error)
    with pytest.raises(nbdist.RankError, match="has freed"):
        session.peek("(t := torch.ones(4), t.untyped_storage().resize_(0), t.sum())")
    await_progress(session)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "compiled"])
def test_peeks_watches_pulls_and_diffs_leave_the_run_alone(warm_pool, wrapper):
    check_looks_leave_the_run_alone(warm_pool(2), wrapper)


def test_a_peek_that_blocks_is_undone_before_the_cell_goes_on(warm_pool):
    train(session := warm_pool(2))
    session.pause()
    session.run("""
import threading
gate = threading.Lock()
gate.acquire()
def blocked():
    model.eval()
    try:
        gate.acquire()
    finally:
        model.eval()
""")
    session.resume()
    with pytest.raises(nbdist.RankError, match="no answer"):
        session.peek("blocked()")
    await_progress(session)
    session.peek("gate.release()")
    await_progress(session)
    assert session.peek("model.training") == [True, True]


def test_a_stop_does_not_wait_for_a_peek_that_is_blocked(pool):
    session = pool(1)
    session.submit("""
import threading, time
from nbdist._rank import main_thread_hold
main_thread_hold._MAX_SECONDS_HELD = 1e6
class Blocks:
    def __reduce__(self):
        threading.Event().wait()
while True:
    time.sleep(0.01)
""")
    wait_until(lambda: session.ranks_that_define("Blocks") == [0])
    with pytest.raises(nbdist.RankError, match="no answer"):
        session.peek("Blocks()")
    session.interrupt()
    assert session.run("1 + 1", timeout=PATIENCE).results == {0: "2"}


def test_a_peek_that_cannot_be_stopped_lets_the_cell_go_on_for_good(pool):
    session = pool(1)
    session.submit(
        """
import sys, time
from nbdist._training.looks import suspension
suspension._MOST_RESUMPTIONS = 1
def stubborn():
    while True:
        try:
            while True:
                time.sleep(0.01)
        except BaseException:
            pass
def stays(frame):
    return frame is not None and (frame.f_code is suspension.Suspension.end.__code__ or stays(frame.f_back))
ready, seen = True, 0
while seen < 20:
    time.sleep(0.01)
    seen += any(map(stays, sys._current_frames().values()))
""",
        timeout=PATIENCE,
    )
    wait_until(lambda: session.ranks_that_define("ready") == [0])
    with pytest.raises(nbdist.RankError, match="no answer"):
        session.peek("stubborn()")
    session.wait()


SLOW_TO_READ = """
import queue, threading
from nbdist._rank import main_thread_hold
main_thread_hold._MAX_SECONDS_HELD = 0.3
readers, has_moved_on = queue.SimpleQueue(), threading.Lock()
has_moved_on.acquire()
class Slow:
    def __reduce__(self):
        readers.put(threading.current_thread())
        has_moved_on.acquire()
        return int, ()
torch.manual_seed(0)
ready = True
reader = readers.get()
drawn = [torch.rand(1).item()]
has_moved_on.release()
reader.join()
drawn.append(torch.rand(1).item())
torch.manual_seed(0)
assert drawn == [torch.rand(1).item(), torch.rand(1).item()]
"""


def test_a_peek_whose_value_is_slow_to_read_never_sets_the_run_back(pool):
    session = pool(1)
    session.submit(SLOW_TO_READ, timeout=PATIENCE)
    wait_until(lambda: session.ranks_that_define("ready") == [0])
    with pytest.raises(nbdist.RankError, match=r"given up|no answer"):
        session.peek("torch.rand(1), Slow()")
    session.wait()


def test_a_curve_has_each_ranks_true_values(warm_pool):
    check_curves(warm_pool(2))


def test_a_curve_shows_a_variable_of_a_function_that_returns_before_the_step(warm_pool):
    check_curves_from_a_helper(warm_pool(2))


def test_a_cell_without_an_optimizer_is_watched_by_the_clock(warm_pool):
    curves = warm_pool(2).run("value = 3 + rank", watch="value").report.curves
    assert [(curve.unit, curve.y[-1]) for curve in curves] == [("s", 3), ("s", 4)]


WATCHED_STEPS = """
import queue, time
empty = queue.Queue()
def spin():
    while True:
        pass
def dawdle():
    time.sleep(0.02)
    open(log, "a").write("x")
    return 1
optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
"""


@pytest.mark.parametrize(("expression", "shown"), [("empty.get()", "in `--watch empty.get()`"), ("spin()", "spin")])
def test_a_watch_that_never_ends_delays_neither_a_stop_nor_the_run_for_good(pool, expression, shown):
    session = pool(1)
    session.run(WATCHED_STEPS)
    session.submit("while True: optimizer.step()", watch=expression)
    wait_until(lambda: shown in str(session.ask_ranks(Observe(), None, PATIENCE)))
    session.interrupt()
    session.run("from nbdist._training import watching\nwatching._MAX_SECONDS_FOR_A_SAMPLE = 0.1")
    (curve,) = session.run("optimizer.step()", watch=expression, timeout=PATIENCE).report.curves
    assert "given up" in curve.problem


def test_a_watch_that_waits_keeps_to_its_share_of_the_time(warm_pool, tmp_path):
    session = warm_pool(1)
    session.run(WATCHED_STEPS + f"log = {str(tmp_path / 'samples')!r}")
    session.run("for _ in range(64): optimizer.step()", watch="dawdle()")
    assert (tmp_path / "samples").read_text() == "xx"
