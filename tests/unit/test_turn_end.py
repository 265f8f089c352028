"""Where the turn of a loop ends, in which an optimizer has stepped: for a periodic save, and for a pause."""

import contextlib
import dis
import math
import sys
import types

import pytest
import torch

from nbdist._training import events
from nbdist._training.pausing import loops, tracer
from nbdist._training.pausing.turns import Turns
from nbdist._training.saves.periodic import Periodic
from nbdist._training.steps import Steps

LONG = "; ".join(["pad = [pad]"] * 150)  # so that jumps need an EXTENDED_ARG
CASES = {
    "for": ("for i in range(3):\n step()\n did('a')\ndid('z')", 2, ["aa"]),
    "for, in its last turn": ("for i in range(3):\n step()\n did('a')\ndid('z')", 3, ["aaa"]),
    "on one line": ("for i in range(3): step(); did('a')", 2, ["aa"]),
    "while, in its last turn": ("while len(log) < 2:\n step()\n did('a')\ndid('z')", 2, ["aa"]),
    "while, at the end": ("while len(log) < 2:\n step()\n did('a')", 2, ["aa"]),
    "break": ("while True:\n step()\n did('a')\n if len(log) == 2:\n  break\ndid('z')", 2, ["aa"]),
    "continue": ("for i in range(3):\n step()\n did('a')\n if i:\n  continue\n did('b')", 2, ["aba"]),
    "a later loop in the turn": ("for i in range(2):\n step()\n for j in 'ab':\n  did(j)", 1, ["ab"]),
    "mid-epoch": ("for e in range(2):\n for i in range(2):\n  step()\n  did('a')\n did('e')", 1, ["a"]),
    "an epoch's end": ("for e in range(2):\n for i in range(2):\n  step()\n  did('a')\n did('e')", 2, ["aa", "aae"]),
    "a long body": (f"pad = 0\nfor e in 'xy':\n for i in 'xy':\n  step()\n  {LONG}\n did('e')", 2, ["", "e"]),
    "an epoch that breaks": (
        "for e in range(2):\n for i in range(9):\n  step()\n  if i:\n   break\n did('e')",
        2,
        ["e"],
    ),
    "an epoch in a function": (
        "def epoch():\n for i in range(2):\n  step()\n  did('a')\n did('f')\nfor e in range(2):\n epoch()\n did('e')",
        2,
        ["aa", "aafe"],
    ),
    "a generator": ("def steps():\n while True:\n  step()\n  yield\nfor _ in zip('xy', steps()):\n did('a')", 1, ["a"]),
    "a caught error": (
        "for i in range(2):\n try:\n  step()\n  1 / 0\n except Exception:\n  did('c')\n did('a')",
        1,
        ["ca"],
    ),
    "an error": ("for i in range(2):\n step()\n 1 / 0", 1, []),
    "an error in a block": ("for i in range(2):\n with block():\n  step()\n  1 / 0", 1, []),
    "an error with clean-up": ("try:\n for i in range(2):\n  step()\n  1 / 0\nfinally:\n did('f')", 1, []),
}


class Run:
    """A cell whose `step()` counts as an optimizer's, and whose `did()` adds to a log."""

    def __init__(self, monkeypatch):
        self.log = []
        self.saves = []
        self.steps = Steps()
        self.journal = types.SimpleNamespace(total=0, history=[])
        monkeypatch.setattr(events.loop_turn, "hook", None)
        monkeypatch.setattr(type(self.steps.pace), "is_steady", property(lambda pace: pace.count > 0))
        Turns(self.steps, self.journal).install()

    def step(self):
        self.steps.total += 1
        self.steps.pace.count += 1
        self.steps.history(self).position = (0, self.steps.total)
        events.after_step.emit(self, self.steps.total)

    def communicate(self):
        self.journal.total += 1
        self.journal.history.append(types.SimpleNamespace(posted=math.inf))

    def saving(self, every):
        return Periodic(every, self.steps, lambda frame: None, lambda optimizer: True, self.save).saving()

    def save(self, number, place):
        self.saves.append((self.steps.total, "".join(self.log)))

    def run(self, source):
        names = {"step": self.step, "communicate": self.communicate, "did": self.log.append, "log": self.log}
        names |= {"block": contextlib.nullcontext, "torch": torch}
        exec(compile(source, "<In[1] #1>", "exec"), names)


@pytest.fixture
def run(monkeypatch):
    before = sys.gettrace()
    yield Run(monkeypatch)
    events.cancel_the_cells_subscriptions()
    assert sys.gettrace() is before


@pytest.mark.parametrize(("source", "due", "ends"), CASES.values(), ids=CASES)
def test_a_save_comes_after_these_lines(run, source, due, ends):
    with contextlib.suppress(ZeroDivisionError), run.saving(every=due):
        run.run(source)
    assert [log for step, log in run.saves if step == due] == ends


TURNS = {
    "for": ("for i in range(2):\n step()\n did('a')", ["a", "aa"]),
    "a later loop in the turn": ("for i in range(2):\n step()\n for j in 'ab':\n  did(j)", ["ab", "abab"]),
    "a step in a function": ("def f():\n step()\n did('f')\nfor i in range(2):\n f()\n did('a')", ["fa", "fafa"]),
    "accumulation": ("for i in range(4):\n if i % 2 == 0:\n  step()\n did('a')", ["a", "aaa"]),
    "over a model's parts": ("for i in 'x':\n for m in [torch.nn.ReLU()] * 2:\n  step()\n did('a')", ["a"]),
    "no optimizer": ("for i in 'x':\n communicate()\n for j in 'ab':\n  did(j)", ["ab"]),
    "neither steps nor operations": ("for i in 'abc':\n did(i)", ["a"]),
}


@pytest.mark.parametrize(("source", "turns"), TURNS.values(), ids=TURNS)
def test_a_pause_can_hold_after_these_lines(run, source, turns):
    seen = []

    def on_turn(frame):
        if frame.f_code.co_filename == "<In[1] #1>":
            seen.append("".join(run.log))

    with events.loop_turn.intercept(on_turn):
        run.run(source)
    assert seen == turns


def test_a_turn_is_saved_before_a_pause_holds_there_and_followed_on_after_it(run):
    saves_at_the_pause = []

    def pause(frame):
        if frame.f_code.co_filename == "<In[1] #1>" and run.steps.total == 2:
            subscription.cancel()
            with events.cell_set_aside():
                saves_at_the_pause.extend(run.saves)
                assert not tracer.in_running_frame.subscriptions and not frame.f_trace

    with events.loop_turn.intercept(pause) as subscription, run.saving(every=2):
        run.run("for e in 'x':\n for i in range(2):\n  step()\n  did('a')\n did('e')")
    assert saves_at_the_pause == [(2, "aa")]
    assert run.saves == [(2, "aa"), (2, "aae")]


def test_a_debugger_misses_no_line_while_a_turn_is_traced(run):
    lines = []

    def debugger(frame, event, argument):
        if event == "line" and frame.f_code.co_filename == "<In[1] #1>":
            lines.append(frame.f_lineno)
        return debugger

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        with run.saving(every=1):
            run.run("for i in range(2):\n step()\n did('a')\ndid('z')")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert lines == [1, 2, 3, 1, 2, 3, 1, 4]


def test_what_is_known_of_a_loop_inside_another():
    source = "best = 0\nwhile epoch < 3:\n total = 0\n for x in data:\n  y = x\n  total += y\n epoch += 1\nlast = y"
    code = compile(source, "<In[1] #1>", "exec")
    head = next(each.offset for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    assert (loops.first_line(code, head, head), loops.first_line(code, head)) == (4, 2)
    assert loops.assigned_in_loop(code, head) == {"epoch": True, "total": True, "x": False, "y": False}
