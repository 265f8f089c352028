"""A look, or an evaluation in a pause, leaves a run bit for bit as it would have been."""

import collections
import contextlib
import functools
import inspect
import itertools
import sys
import threading

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nbdist._errors import OptionError
from nbdist._process.scope import Expression
from nbdist._protocol.facts import Span, Timeline
from nbdist._rank.evidence.timelines import joined
from nbdist._torch import modules
from nbdist._training import events, main_thread
from nbdist._training.looks.look import Look
from nbdist._training.looks.roots import roots_of
from nbdist._training.pausing import paused_run
from nbdist._training.pausing.setting_aside import set_aside
from support import PATIENCE, looked_at, wait_until


@pytest.fixture(autouse=True)
def hooks(monkeypatch):
    """The hooks that a pause needs. Those of a rank would stay in this process for good."""
    monkeypatch.setattr(events.module_call, "hook", functools.partial(modules.following_calls, events.module_call))
    with register_optimizer_step_post_hook(lambda optimizer, *_: events.update_ends.emit(optimizer)):
        yield


def run(code, namespace):
    exec(compile(code, "/cell.py", "exec"), namespace)
    return namespace


def build():
    return run(looked_at.BUILD, {"__name__": "__main__"})


def train(between_steps=None, in_mid_step=None):
    namespace = build()

    def in_some_steps(hook):
        """Those lie in mid-epoch, and where one epoch gives way to the next."""
        return lambda: hook(namespace) if hook and len(namespace["losses"]) in (3, 7) else None

    namespace["train"](in_some_steps(between_steps), in_some_steps(in_mid_step))
    return namespace["outcome"](), namespace["losses"], namespace["evaluations"]


@pytest.fixture(scope="module")
def undisturbed():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # these tensors are tiny, and more threads would only wait for each other
    yield train()
    torch.set_num_threads(threads)


def test_what_cannot_be_undone_is_refused_and_changes_nothing(undisturbed):
    def look(namespace):
        for text in ("next(numbers)", "[next(each) for each in tickets.values()]", "(lambda: list(numbers))()"):
            with pytest.raises(OptionError, match="iterator"):
                look_at(text, namespace)
        for text in ("next(tickets['next'])", "next(pair[0])"):
            with pytest.raises(OptionError, match="iterator"):
                look_at(text, namespace | {"pair": (namespace["numbers"],)})
        with pytest.raises(OptionError, match="convert"):
            look_at("model.double()", namespace)
        assert look_at("__import__('copy').deepcopy(model.norm).double().bias", namespace).dtype == torch.float64
        assert look_at("repr(tickets['next'])", namespace) == repr(namespace["tickets"]["next"])

    def differentiate(namespace):
        with pytest.raises((OptionError, RuntimeError), match="backward"):  # torch's error, once the graph is freed
            look_at("torch.autograd.grad(loss, model.first.bias)", namespace)

    assert train(look, differentiate) == undisturbed


def look_at(text, namespace):
    with Look() as look:
        return copy_of(look.evaluate(Expression(text), namespace))


def copy_of(value):
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


@contextlib.contextmanager
def paused(namespace, notices=None):
    frame = run("import sys\nframe = sys._getframe()", {})["frame"]
    with set_aside(frame, namespace, {}, torch.device("cpu"), ([] if notices is None else notices).append):
        yield


def cell(code, namespace):
    with paused_run.running_a_cell(), contextlib.suppress(ZeroDivisionError):
        run(code, namespace)


@pytest.mark.parametrize("text", looked_at.EVALUATIONS + looked_at.EDITS)
def test_a_look_leaves_the_run_alone(text, undisturbed):
    def look(namespace):
        with contextlib.suppress(ZeroDivisionError):
            look_at(text, namespace)

    assert train(look, look) == undisturbed


def test_a_look_gives_what_the_expression_would():
    expected = eval("evaluate() + model(probe)", build())
    assert look_at("evaluate() + model(probe)", build()) == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("text", [*looked_at.EVALUATIONS, "model(probe).backward()"])
def test_an_evaluation_in_a_pause_leaves_the_run_alone(text, undisturbed):
    def pause(namespace):
        with paused(namespace):
            cell(text, namespace)
            cell(text, namespace)

    assert train(pause) == undisturbed


@pytest.mark.parametrize(
    "edit",
    [
        "optimizer.param_groups[0]['lr'] = 0.5",
        "model.first.bias.data.add_(1)",
        "model.norm.running_mean.data.fill_(2)",
        "model.norm.reset_running_stats(); model.counting.calls = 100",
        "model.attention.dropout.p = 0.0",
        "model.load_state_dict({key: torch.ones_like(value) for key, value in model.state_dict().items()})",
        "loader.batch_sampler.batch_size = 1; weights.epoch = 50",
    ],
)
def test_what_a_cell_means_to_change_outlasts_the_evaluations_around_it(edit, undisturbed):
    evaluation = "[model(x) for x in loader], list(weights)"

    def edit_once(namespace):
        if len(namespace["losses"]) == 3:
            run(edit, namespace)

    def pause_once(namespace):
        if len(namespace["losses"]) == 3:
            with paused(namespace):
                cell(f"{evaluation}\n{edit}\n{evaluation}", namespace)

    assert train(pause_once) == train(edit_once) != undisturbed


def test_weights_that_are_swapped_in_for_an_evaluation_and_out_again_leave_no_trace(undisturbed):
    swap = """
own = [each.clone() for each in model.buffers()]
for each in model.norm.buffers():
    each.data.fill_(30)
model(probe)
for each, value in zip(model.buffers(), own):
    each.data.copy_(value) if any(each is other for other in model.norm.buffers()) else None
"""

    def pause(namespace):
        with paused(namespace):
            cell(swap, namespace)

    assert train(pause) == undisturbed


def test_a_pause_keeps_a_cells_own_results_and_says_what_it_puts_back():
    namespace, notices = build(), []
    run("other = nn.BatchNorm1d(3)", namespace)
    with paused(namespace, notices):
        cell("seen = []\nmodel.norm.register_forward_hook(lambda *_: seen.append(1))\nmodel.train()(probe)", namespace)
        cell("fresh = nn.BatchNorm1d(3)\nfresh(probe)", namespace)
        cell("other(probe).sum().backward()\ntorch.optim.SGD(other.parameters()).step()", namespace)
    counts = eval("[int(norm.num_batches_tracked) for norm in (model.norm, fresh, other)]", namespace)
    assert (counts, namespace["seen"]) == ([0, 1, 1], [1])
    assert "BatchNorm's statistics, was put back" in notices[0]
    assert notices[1:] == ["`BatchNorm1d` was put back in eval() mode, as in the loop."]


def test_a_pause_hides_no_call_of_a_module_from_another_subscriber():
    namespace, called = build(), []
    model, before = namespace["model"], torch.nn.Module.__call__
    with paused(namespace), events.module_call.subscribe(lambda module, *_: called.append(module), ""):
        cell("model(probe), model(probe)", namespace)
    assert (called.count(model), called.count(model.norm)) == (2, 2)
    assert model.norm.num_batches_tracked == 0 and torch.nn.Module.__call__ is before


def test_a_save_in_a_pause_sees_the_runs_state_and_a_restore_replaces_it():
    namespace = build()
    state = torch.get_rng_state()
    with paused(namespace):
        cell("model(probe)", namespace)
        with paused_run.in_effect():
            assert torch.get_rng_state().equal(state) and namespace["model"].norm.num_batches_tracked == 0
            state = torch.manual_seed(9).get_state()
            namespace["model"].norm.num_batches_tracked.fill_(40)
        cell("model(probe)", namespace)
    assert torch.get_rng_state().equal(state) and namespace["model"].norm.num_batches_tracked == 40


def test_what_another_thread_does_meanwhile_is_not_undone():
    code = """
import numpy, queue, threading
batches, orders, replies = [], queue.Queue(), queue.Queue()
def fetch():
    while orders.get():
        batches.append(numpy.random.rand())
        replies.put(None)
def meanwhile():
    orders.put(True), replies.get()
    return len(batches)
thread = threading.Thread(target=fetch)
thread.start()
"""
    namespace = run(code, {})
    try:
        assert [look_at("meanwhile()", namespace) for _ in range(2)] == [1, 2]
        assert len(set(namespace["batches"])) == 2
    finally:
        namespace["orders"].put(False)
        namespace["thread"].join()


def test_a_look_under_autocast_leaves_no_cast_weights_behind():
    namespace = {"torch": torch, "layer": torch.nn.Linear(2, 2)}
    with torch.autocast("cpu"):
        look_at("torch.no_grad()(layer)(torch.ones(2))", namespace)
        namespace["layer"](torch.ones(2)).sum().backward()
    assert namespace["layer"].weight.grad is not None


@pytest.mark.parametrize(
    ("text", "roots"),
    [
        ("loss", []),
        ("step, state['losses'][-1], state['losses'][-2:], len(state['losses'])", []),
        ("sum(state['losses'][-2:]) / step", [2.0, 3.0, 7]),
        ("state['losses'].pop()", [[1.0, 2.0, 3.0]]),
        ("[state[step] for step in ['losses']]", [{"losses": [1.0, 2.0, 3.0]}, "losses"]),
    ],
)
def test_an_expression_is_guarded_only_for_what_it_computes_with(text, roots):
    assert roots_of(Expression(text), {"loss": 0.5, "step": 7, "state": {"losses": [1.0, 2.0, 3.0]}}) == roots


def test_the_pauses_are_cut_out_of_a_timeline():
    def stretch(began):
        return Timeline(0, began, began + 2, (Span("barrier", "", 1, "", "", began + 1, began + 1, began + 2),), 1)

    whole = joined((stretch(0), stretch(50), stretch(100)))
    assert (whole.began, whole.ended, whole.dropped) == (96, 102, 3)
    assert [(span.wait_began, span.ended) for span in whole.spans] == [(97, 98), (99, 100), (101, 102)]


def begin_beside(text, variables):
    """Evaluate on a thread of its own, as a peek does. Return the look, and a function that waits for its end."""
    look = Look(hold=lambda: None, seconds=PATIENCE)

    def evaluate():
        with contextlib.suppress(OptionError), look:
            look.evaluate(Expression(text), variables)

    thread = threading.Thread(target=evaluate, daemon=True)
    thread.start()
    return look, lambda: wait_until(lambda: not thread.is_alive())


def test_a_suspension_waits_for_the_operator_that_is_under_way():
    result = torch.zeros(1500, 1500)
    code = "def multiply():\n    torch.mm(factor, factor, out=result)\n    gate.acquire()"
    variables = run(code, {"torch": torch, "factor": torch.ones(1500, 1500), "result": result, "gate": locked()})
    look, await_its_end = begin_beside("multiply()", variables)
    wait_until(lambda: result[0, 0] != 0)
    look.suspend(release=lambda: None)
    variables["gate"].release()
    await_its_end()
    assert not result.any()


BLOCKED = """
import contextlib, io, torch
seen, weights, batches = {"step": 1}, torch.zeros(2), (each for each in range(3))
def blocked():
    with lock, contextlib.redirect_stdout(io.StringIO()):
        weights.add_(5)
        try:
            arrived.release(); seen["late"] = gate.acquire()
        finally:
            seen["step"] = 1
            with contextlib.suppress(Exception):
                next(batches)
            weights.zero_()
"""


def locked():
    lock = threading.Lock()
    lock.acquire()
    return lock


def test_a_suspended_look_lets_go_of_its_locks_when_it_wakes_and_leaves_the_runs_progress():
    stdout = sys.stdout
    variables = run(BLOCKED, {"arrived": locked(), "gate": locked(), "lock": threading.Lock()})
    look, await_its_end = begin_beside("blocked()", variables)
    assert variables["arrived"].acquire(timeout=PATIENCE)
    look.suspend(release=lambda: None)
    assert sys.stdout is stdout and variables["weights"].tolist() == [0, 0]
    variables["seen"]["step"] = 2
    variables["weights"] += 1
    variables["gate"].release()
    await_its_end()
    assert not variables["lock"].locked()
    assert (variables["seen"], variables["weights"].tolist()) == ({"step": 2}, [1, 1])
    assert next(variables["batches"]) == 0


OVERDUE = """
import itertools, threading
lock, condition = threading.Lock(), threading.Condition(threading.Lock())
def with_locks():
    with lock:
        run_out_of_time()
    with condition:
        condition.wait(0)
def in_a_loop():
    while True:
        with_locks()
def in_a_native_loop():
    with_locks()
    any(map(lambda turn: None, itertools.count()))
"""


@pytest.mark.parametrize("text", ["in_a_loop()", "in_a_native_loop()"])
def test_an_overdue_look_is_stopped_where_it_leaves_no_lock_held(text):
    variables = run(OVERDUE, {})
    with pytest.raises(OptionError, match="given up"), Look(seconds=PATIENCE) as look:
        variables["run_out_of_time"] = functools.partial(setattr, look, "_deadline", 0.0)
        look.evaluate(Expression(text), variables)
    assert not variables["lock"].locked() and variables["condition"].acquire(blocking=False)


def test_an_overdue_look_lets_an_import_finish(tmp_path, monkeypatch):
    (tmp_path / "slow_library.py").write_text(
        "import time\ntime.sleep(1)\nfor turn in range(3):\n    is_whole = turn == 2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    variables = run("def load():\n    import slow_library\n    while True:\n        pass", {})
    with pytest.raises(OptionError, match="given up"), Look(seconds=PATIENCE) as look:
        monkeypatch.setattr("time.sleep", lambda seconds: setattr(look, "_deadline", 0.0))
        look.evaluate(Expression("load()"), variables)
    assert sys.modules.pop("slow_library").is_whole


def test_a_handler_that_interrupts_itself_at_any_line_makes_each_call_once(monkeypatch):
    handle = inspect.unwrap(main_thread._make_calls)
    for moment in range(12):
        made = []
        monkeypatch.setattr(main_thread, "_calls", collections.deque([made.append]))
        lines = itertools.count()

        def trace(frame, event, argument):
            if next(lines) == moment:  # noqa: B023
                handle(0, frame)
            return trace

        sys.settrace(trace)
        try:
            handle(0, sys._getframe())
        finally:
            sys.settrace(None)
        assert len(made) == 1
