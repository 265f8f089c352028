"""Functions and classes that are pushed, pulled, or copied between ranks."""

import threading

import pytest

from nbdist._transport import values


@pytest.fixture
def run(notebook):
    """Runs cells in namespaces that start empty, and returns the last one's text."""
    empty = "[globals().pop(n) for n in set(globals()) - globals().setdefault('_first', {*globals(), '_first'})];"
    notebook.run(empty)
    notebook.run(f"%%distributed\n{empty}")
    return lambda *cells: [notebook.run(cell).text for cell in cells][-1]


def on_ranks(code):
    return f"%%distributed\n{code}"


def test_every_kind_of_pushed_code_sees_the_ranks_globals(run):
    run(
        """
import contextlib, dataclasses, enum, functools, torch
scale, count, rank, only_in_a_class = 1, 0, 'of the notebook', 5
def bump():
    global count
    count += 1
def twice(f):
    @functools.wraps(f)
    def wrapper(): return 2 * f() * scale
    return wrapper
@twice
def decorated(): return scale
@torch.no_grad()
def no_grad(): return scale
@functools.cache
def cached(n): return cached(n - 1) if n else scale
@contextlib.contextmanager
def managed(): yield scale
def factory():
    class Inner:
        size = scale + only_in_a_class
    return Inner
class Kind(enum.Enum):
    A = 1
    def scaled(self): return scale
@dataclasses.dataclass
class Net:
    width: int = dataclasses.field(default_factory=lambda: scale)
    @property
    def me(self): return [rank for _ in 'x']
times = lambda x: x * scale
@torch.compile(backend='eager')
def fast(x): return x * scale
%dist_push bump decorated no_grad cached managed factory Kind Net times fast""",
        on_ranks("""
scale = 10
bump()
with managed() as inside:
    seen = count, decorated(), no_grad(), cached(2), inside, factory().size, Kind.A.scaled(), Net().width, Net().me
assert seen == (1, 200, 10, 10, 10, 15, 10, 10, [rank]), seen
compiled = torch.compile(times, backend='eager', fullgraph=True)
assert compiled(torch.ones(1)) == 10
scale = 20
assert compiled(torch.ones(1)) == fast(torch.ones(1)) == 20"""),
    )


def test_what_came_along_is_refreshed_unless_the_ranks_have_made_it_their_own(run):
    run("a, b, c, d = [1], [1], [1], [1]\ndef f(): return a + b + c + d\n%dist_push f")
    run(on_ranks("b = [2]\nc[0] = 2\nalias = d"))
    text = run("a[0] = b[0] = c[0] = 3\n%dist_push f")
    assert "Ranks 0-1 have their own `b`, `c`" in text and "%dist_push b c" in text
    run(on_ranks("assert f() == [3, 2, 2, 1] and alias is d"))


def test_a_redefined_function_or_class_comes_along_again(run):
    code = "import os\ndef g(): return os.path.sep * {0}\nclass Block:\n    n = {0}\ndef f(): return g(), Block()\n"
    run(code.format(1) + "%dist_push f", on_ranks("import copy\ncopy.deepcopy(f())"))
    assert run(code.format(2) + "%dist_push f") == ""
    run(on_ranks("assert (len(f()[0]), f()[1].n) == (2, 2)"))


def test_a_global_that_the_ranks_have_need_not_be_picklable(run, notebook):
    refused = notebook.attempt("import threading\nlock = threading.Lock()\ndef f(): return lock\n%dist_push f")
    assert "`f` uses `lock`, which cannot be pickled" in refused.text
    run(on_ranks("lock = 7"), "%dist_push f", on_ranks("assert f() == 7"))


def test_code_that_runs_while_a_value_arrives_has_its_globals(run):
    run(
        "import math\nclass Root:\n    def __setstate__(self, state): self.x = math.sqrt(state['x'])\n"
        "root = Root()\nroot.x = 9\n%dist_push root",
        on_ranks("assert root.x == 3"),
    )


def test_pulled_code_keeps_the_ranks_values_apart_and_the_notebooks_alone(run):
    run(on_ranks("offset, mine, same = 10 * rank, 1, 5\ndef g(): return offset\ndef f(): return g() + mine + rank"))
    run("mine = 100\n%dist_pull f\nassert [one() for one in f] == [100, 111] and not {'offset', 'rank'} & {*globals()}")
    assert "`offset` came along from rank 0" in run("%dist_pull g -r 0\nassert g() == 0")
    run("del g\nmine = 200\nassert [one() for one in f] == [200, 211]")
    assert "pulled earlier now sees the new `offset`" in run("%dist_pull g -r 1\nassert g() == 10")
    run("%dist_pull g offset\nassert [one() for one in g] == offset == [0, 10]")
    run(on_ranks("def h(): return same"), "%dist_pull h\nassert same == 5\nsame = 6\nassert h[0]() == h[1]() == 6")


def test_only_a_class_that_is_named_changes_the_receivers(run):
    run("class Net:\n    size = 1\n%dist_push Net", on_ranks("Net.size = 2\nnet = Net()"))
    run("%dist_pull net -r 0\nassert type(net) is Net and Net.size == 1\n%dist_push net")
    run(on_ranks("assert type(net) is Net and Net.size == 2"))
    run("Net.size = 3\n%dist_push Net", on_ranks("assert net.size == 3"))
    run("class Net:\n    size = 4\n%dist_push Net", on_ranks("assert (Net.size, net.size) == (4, 3)"))


def test_a_class_that_one_cell_defined_is_the_same_on_every_rank(run):
    run(
        on_ranks("""
import dataclasses
@dataclasses.dataclass
class Config:
    lr: float = 0.1
class Net(torch.nn.Linear):
    def forward(self, x): return super(Net, self).forward(x)
pair = Net(1, 1), Config(rank)"""),
        "%dist_pull pair -r 0\nback = pair\n%dist_push back\n%dist_push pair --from-rank 1",
        on_ranks("assert [*map(type, back + pair)] == [Net, Config] * 2 and pair[1] == Config(1)"),
    )


def test_pushed_code_has_its_cell_and_lines_in_tracebacks_and_the_debugger(run, notebook):
    label = run("import json\ndef parse(text):\n    return json.loads(text)\n%dist_push parse\nprint(len(In) - 1)")
    report = notebook.attempt(on_ranks("parse('{' if rank else '1')")).report
    frame = [frame for frame in report["causes"][0]["frames"] if frame["user"]][-1]
    assert (frame["file"], frame["line"], frame["source"]) == (f"In[{label.strip()}]", 3, "return json.loads(text)")
    assert "def parse(text):" in notebook.run("%dist_debug", answers=["ll", "q"]).text


def test_pulled_code_has_its_source(run, notebook):
    run(on_ranks("def fail():\n    return 1 / 0"), "%dist_pull fail -r 0")
    assert "3     return 1 / 0" in notebook.attempt("fail()").text


def test_a_function_moves_between_ranks_without_its_sharded_model(run):
    run(
        on_ranks("from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(torch.nn.Linear(2, 2))"),
        "%%rank 0\ndef size(): return model.in_features",
        "%dist_push size --from-rank 0",
        "%%rank 1\nassert size() == 2\ndel size, model",
    )
    assert "`model` cannot be copied" in run("%dist_push size --from-rank 0")
    run("%%rank 1\nassert 'model' not in globals() and callable(size)")


@pytest.mark.parametrize("line", ["x -r 0 1", "x -r [0, 1]", "-r 0 1 x", "-r 0-1 x"])
def test_ranks_are_written_as_for_a_cell(run, line):
    run(f"x = 1\n%dist_push {line}\n%dist_pull {line}\nassert x == [1, 1]")


def test_the_notebooks_magics_give_a_hint_on_a_rank(run, notebook):
    names = run(
        "tables = get_ipython().magics_manager.magics\n"
        "print(*(n for n, f in tables['line'].items() if f.__module__.startswith('nbdist')))"
    ).split()
    assert "dist_pull" in names
    run(on_ranks(f"assert not (m := set({names}) - set(get_ipython().magics_manager.magics['line'])), m"))
    assert "%dist_pull works in the notebook" in notebook.attempt(on_ranks("x = 1\n%dist_pull x")).text
    assert "%%rank must be the first line" in notebook.attempt(on_ranks("x = 1\n%%rank 0\nx")).text


def test_code_can_move_without_its_globals_and_a_failure_has_a_name():
    sender, receiver = {"__name__": "__main__", "lock": threading.Lock()}, {}
    exec("def f(): return lock\nclass Odd:\n    def __reduce__(self): return f, ()", sender)
    loaded = values.load(values.dump({"f": sender["f"]}, sender, bring_globals=False), receiver, "cpu")
    assert loaded["f"].__globals__ is receiver and receiver == {}
    with pytest.raises(values.Unpicklable) as unpicklable:
        values.dump({"good": 1, "f": sender["f"]}, sender)
    with pytest.raises(values.Unloadable) as unloadable:
        values.load(values.dump({"good": 1, "odd": sender["Odd"]()}, sender, bring_globals=False), receiver, "cpu")
    assert (unpicklable.value.name, unloadable.value.name, receiver) == ("f", "odd", {})


def test_functions_and_classes_of_the_notebook(run):
    run(
        "import torch\nscale = 3\n"
        "class Net(torch.nn.Module):\n    def forward(self, x): return helper(x) + rank\n"
        "def helper(x): return x * scale\n"
        "%dist_push Net"
    )
    run("%%distributed\nnet = Net()\nout = net(1)\nclass Theirs:\n    def hello(self): return 'hi'\nthing = Theirs()")
    run("%dist_pull out net thing\nassert out == [3, 4] and isinstance(net[0], Net) and thing[1].hello() == 'hi'")
