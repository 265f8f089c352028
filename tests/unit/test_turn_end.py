"""Where the turn of a loop ends, in which an optimizer has stepped."""

import contextlib
import dis
import sys
import types

import pytest

from nbdist._training.pausing import loops
from nbdist._training.pausing.turn_end import TurnEnd
from nbdist._training.pausing.turns import Turns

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


@pytest.mark.parametrize(("source", "due", "ends"), CASES.values(), ids=CASES)
def test_the_turn_ends_after_these_lines(source, due, ends):
    log, seen = [], []
    steps = types.SimpleNamespace(total=0, is_in_step=False)
    turns = Turns(steps, types.SimpleNamespace(total=0), on_turn=None)

    def step():
        steps.total += 1
        if steps.total == due:
            end = TurnEnd(turns, sys._getframe(), lambda *_: seen.append("".join(log)))
            turns.follow(sys._getframe(), end.on_event)

    cell = compile(source, "<In[1] #1>", "exec")
    with contextlib.suppress(ZeroDivisionError):
        exec(cell, {"step": step, "did": log.append, "log": log, "block": contextlib.nullcontext})
    turns.follow(sys._getframe(), None)
    assert seen == ends


def test_what_is_known_of_a_loop_inside_another():
    source = "best = 0\nwhile epoch < 3:\n total = 0\n for x in data:\n  y = x\n  total += y\n epoch += 1\nlast = y"
    code = compile(source, "<In[1] #1>", "exec")
    head = next(each.offset for each in dis.get_instructions(code) if each.opname == "FOR_ITER")
    assert (loops.first_line(code, head, head), loops.first_line(code, head)) == (4, 2)
    assert loops.assigned_in_loop(code, head) == {"epoch": True, "total": True, "x": False, "y": False}
