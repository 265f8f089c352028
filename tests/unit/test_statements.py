"""Where a line stands in its function, and which tensors of a healthy rank count as those of a failing line."""

import ast
import linecache
import math
import sys
import textwrap
import traceback
import zlib

import pytest
import torch

from nbdist._protocol.facts import cell_file
from nbdist._protocol.requests import ListTensors
from nbdist._rank.evidence import failing_tensors
from nbdist._rank.evidence.statements import place_of, pop_last_expression, root_of


def as_cell(source):
    """Keep the source as IPython would, and return its file's name."""
    source = textwrap.dedent(source)
    file = cell_file("In[1]", zlib.crc32(source.encode()))
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    return file


def marked_place(source):
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "# here" in text)
    return place_of(as_cell(source), line)


@pytest.mark.parametrize(
    ("source", "scope", "blocks", "loops"),
    [
        ("f()  # here", "Module", [], 0),
        ("for i in x:\n  if i:\n    f()  # here", "Module", ["For body", "If body"], 1),
        ("for i in x:\n  pass\nelse:\n  f()  # here", "Module", ["For orelse"], 0),
        ("while x:\n  def g():\n    f()  # here", "FunctionDef", [], 0),
        ("try:\n  pass\nexcept E:\n  f()  # here", "Module", ["Try handlers", "ExceptHandler body"], 0),
        ("match x:\n  case 1:\n    f()  # here", "Module", ["Match cases", "match_case body"], 0),
        ("%load_ext x\nfiles = !ls\nwith a:\n  f()  # here", "Module", ["With body"], 0),
    ],
)
def test_the_blocks_around_a_line(source, scope, blocks, loops):
    place = marked_place(source)
    assert type(place.scope).__name__ == scope
    assert [f"{type(node).__name__} {part}" for node, part in place.blocks] == blocks
    assert len(place.loops) == loops


@pytest.mark.parametrize("source", ["f(  # here", "f()\n# here\ng()"])
def test_a_line_that_is_in_no_statement_has_no_place(source):
    assert marked_place(source) is None


@pytest.mark.parametrize(
    ("source", "lines"),
    [("x = f(\n  a,  # here\n)", (1, 3)), ("if (a and  # here\n    b):\n  f()", (1, 2))],
)
def test_a_statement_spans_its_own_lines_and_not_its_block(source, lines):
    place = marked_place(source)
    assert (place.first_line, place.last_line) == lines


@pytest.mark.parametrize(
    ("statement", "repeats", "calls_once"),
    [
        ("y = f(x)", False, True),
        ("y = model.f(x)", False, True),
        ("y = f(f(x))", False, False),
        ("y = list(map(f, xs))", False, False),
        ("y = [f(x) for x in xs]", True, False),
        ("while f(x): pass", False, False),  # the line's innermost statement is `pass`
        ("while f(x):  # here\n  pass", True, False),
    ],
)
def test_how_often_a_statement_calls_a_function(statement, repeats, calls_once):
    place = place_of(as_cell(statement), 1)
    assert (place.repeats, place.calls_once("f")) == (repeats, calls_once)


@pytest.mark.parametrize(
    ("body", "is_reached"),
    [
        ("f()  # here", True),
        ("for j in y:\n  f()  # here", True),
        ("f()  # here\ncontinue", True),
        ("if i:\n  f()  # here", False),
        ("with model.no_sync():\n  f()  # here", False),
        ("if i:\n  continue\nf()  # here", False),
    ],
)
def test_whether_every_pass_reaches_a_line(body, is_reached):
    place = marked_place("for i in x:\n" + textwrap.indent(body, "  "))
    assert place.is_always_reached(place.loops[0]) == is_reached


@pytest.mark.parametrize(("line", "names"), [(2, {"b"}), (3, {"b", "c"}), (math.inf, {"b", "c", "d"})])
def test_what_is_assigned_from_a_line_on(line, names):
    place = marked_place("a = 1\nb = 2  # here\nc['x'].grad = 3\ndel d\nf().e = 4")
    assert place.assigned_until(line) == names


@pytest.mark.parametrize(("path", "root"), [("x", "x"), ("batch['x'].grad", "batch"), ("f().x", "")])
def test_the_root_of_a_path(path, root):
    assert root_of(ast.parse(path, mode="eval").body) == root


@pytest.mark.parametrize(("source", "rest", "last"), [("", "", None), ("x = 1", "x = 1", None), ("a\nb", "a", "b")])
def test_only_a_last_expression_is_taken_out(source, rest, last):
    tree = ast.parse(source)
    taken = pop_last_expression(tree)
    assert (ast.unparse(tree), taken and ast.unparse(taken)) == (rest, last)


def run(file, rank, wait=lambda: None):
    """Run a cell in which rank 0 fails in `fail(…)`. Return the namespace, and the traceback's stack."""

    def fail(*arguments, when=True):
        if rank == 0 and when:
            raise ValueError

    namespace = {"torch": torch, "fail": fail, "wait": wait, "x": torch.ones(rank + 2)}
    try:
        exec(compile("".join(linecache.getlines(file)), file, "exec"), namespace)
    except ValueError as error:
        return namespace, in_cell(traceback.walk_tb(error.__traceback__), file)
    return namespace, None


def in_cell(stack, file):
    return [(frame, line) for frame, line in stack if frame.f_code.co_filename == file]


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("y = x\nfail(y)", ["y", "x"]),
        ("batch = {'a': x, 'n': 1}\nfail(batch)", ["batch['a']", "x"]),
        ("batch = [x, x]\nfail(batch[1])", ["batch[1]", "x"]),
        ("def f(a, b):\n  fail(b)\nf(x, x)", ["b", "a"]),
        ("def f():\n  fail()\n  x = 1\nf()", []),
        ("batch = loss = x\nfor batch in fail():\n  loss = batch", ["x"]),
        ("batch = x\nbatch = fail()", ["x"]),
        ("batch = x\nbatch = fail(batch)", ["batch", "x"]),
        ("total = x\ntotal += fail()", ["total", "x"]),
        (
            "many = [[x] * 8] * 3\nfail(many[0], many[1], many[2])",
            [f"many[{i}][{j}]" for i in (0, 1) for j in range(8)],
        ),
    ],
)
def test_the_tensors_of_a_failing_line_come_first(source, names):
    _, stack = run(as_cell(source), rank=0)
    assert [tensor.name for tensor in failing_tensors.tensors_at(*stack[-1])] == names


@pytest.mark.parametrize(
    ("source", "waits_for_it", "is_shown"),
    [
        ("fail(x)", False, True),
        ("with torch.no_grad():\n  fail(x)", False, True),
        ("fail(x)\nx = x[1:]", False, False),
        ("if True:\n  fail(x)", False, False),
        ("fail(x)\nwait()", True, True),
        ("wait()\nfail(x)", True, False),
        ("for i in range(3):\n  fail(x, when=i == 0)\n  wait()", False, True),
        ("for i in range(3):\n  fail(x, when=i == 1)\n  wait()", True, False),
        ("for i in 'ab':\n  fail(x)\n  wait()", True, True),
        ("for i in 'ab':\n  fail(x)\n  wait()", False, False),
        ("def f(x):\n  fail(x)\n  wait()\nf(x)", False, True),
        ("def f(x):\n  fail(x)\n  wait()\nlist(map(f, [x]))", False, False),
        ("[fail(x) for _ in 'a']\nwait()", True, False),
    ],
)
def test_a_healthy_rank_shows_a_tensor_only_from_the_same_pass(source, waits_for_it, is_shown):
    """Rank 1 is asked in its first `wait()`, or else after the cell."""
    file = as_cell(source)
    _, stack = run(file, rank=0)
    request = ListTensors(failing_tensors.visits_of(stack), ("x",), waits_for_it)
    answers = []

    def wait():
        running = in_cell(traceback.walk_stack(sys._getframe()), file)
        answers.append(failing_tensors.counterparts(request, running[::-1], {}))

    namespace, _ = run(file, rank=1, wait=wait)
    answers.append(failing_tensors.counterparts(request, None, namespace))
    assert [tensor.shape for tensor in answers[0]] == (["[3]"] if is_shown else [])
