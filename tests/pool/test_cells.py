"""Ranks are IPython shells, and start-up code pasted from scripts works on them."""

import sys

import pytest

import nbdist
from support import PATIENCE, wait_until
from support.faults import PRELUDE, assert_works, failure_of


@pytest.fixture
def session(warm_pool):
    session = warm_pool(2)
    session.run(PRELUDE)
    return session


def test_the_example_of_the_python_api():
    with nbdist.start(4, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.push(lr=0.5)
        assert isinstance(session.run("x = rank * lr"), nbdist.CellResult)
        assert session.pull("x") == [0.0, 0.5, 1.0, 1.5]
    with pytest.raises(nbdist.OptionError, match="shut down"):
        session.run("x")


def test_the_names_and_the_environment_of_torchrun(session):
    result = session.run(
        "rank, world_size, local_rank, str(device), gpu_id, os.environ['RANK'], os.environ['WORLD_SIZE']"
    )
    assert result.results[1] == "(1, 2, 1, 'cpu', None, '1', '2')"


@pytest.mark.parametrize(
    ("cell", "printed"),
    [
        ("%time x = 1", "Wall time"),
        ("%%time\nx = 1", "Wall time"),
        ("!echo from the shell {rank}", "from the shell 1"),
        ("import asyncio\nawait asyncio.sleep(0)\nprint('awaited')", "awaited"),
        ("import ctypes\nctypes.CDLL(None).printf(b'from C\\n');", "from C"),
        ("import subprocess\nsubprocess.run(['echo', 'from a child']);", "from a child"),
        ("print('no newline', end='')", "no newline"),
    ],
)
def test_ipython_features_and_output(session, cell, printed):
    result = session.run(cell)
    assert printed in result.stdout[1]
    assert result.results == {}


def test_logging_and_warnings_reach_stderr(session):
    text = session.run("import logging, warnings\nlogging.warning('logged')\nwarnings.warn('warned')").stderr[0]
    assert "logged" in text
    assert "warned" in text


def test_ranks_draw_different_random_numbers(pool):
    cell = "import random, numpy\ndrawn = [random.random(), numpy.random.rand(), torch.rand(1).item()]"
    session = pool(2)
    session.run(cell)
    assert all(first != second for first, second in zip(*session.pull("drawn"), strict=True))


def test_results_and_old_tracebacks_pin_no_tensor(session):
    session.run(
        "import weakref\ndef make():\n    global ref\n    ref = weakref.ref(t := ones(1))\n    return t\nmake()"
    )
    session.run("assert ref() is None")
    failure_of(session, "def fail(t): raise ValueError\nfail(make())")
    failure_of(session, "raise KeyError")
    session.run("assert ref() is None")


def test_running_out_of_memory_frees_the_failing_frames(session):
    session.run(
        "import weakref\ndef fill():\n    global ref\n    ref = weakref.ref(t := ones(1))\n"
        "    raise torch.OutOfMemoryError"
    )
    failure_of(session, "fill()")
    session.run("assert ref() is None")


def test_identical_tracebacks_appear_once_with_the_users_frames(session):
    session.run("def inner(x):\n    return x @ x")
    error = failure_of(session, "\ninner(ones(2, 3))")
    (cause,) = error.report.causes
    assert isinstance(error, nbdist.RankError)
    assert cause.ranks == [0, 1]
    assert [(frame.line, frame.source) for frame in cause.frames] == [(2, "inner(ones(2, 3))"), (2, "return x @ x")]
    assert [(tensor.name, tensor.shape) for tensor in cause.tensors] == [("x", "[2, 3]")]


def test_the_failing_tensors_stand_beside_a_healthy_ranks(session):
    (cause,) = failure_of(session, "x = ones(2, 2 + rank)\nx @ x").report.causes
    assert (cause.tensors[0].shape, cause.healthy_rank, cause.healthy_tensors[0].shape) == ("[2, 3]", 0, "[2, 2]")


SHORT_LAST_BATCH = """
class Model(torch.nn.Module):
    def forward(self, x):
        assert rank == 0
        dist.barrier()
class Other(Model): ...
batches = [ones(4), ones(1)]
"""


@pytest.mark.parametrize(
    "cell",
    [
        "for x in batches:\n    assert rank == 0, x",
        "for n, x in enumerate(batches):\n    assert rank == 0, x\ndist.barrier()",
        "for n, x in enumerate(batches):\n    assert rank == 0, x\n    if n: dist.barrier()",
        "for x in batches:\n    assert rank == 0, x\n    if len(x) > 1: continue\n    dist.barrier()",
        "def f(x):\n    assert rank == 0, x\n    if len(x) == 1: dist.barrier()\nlist(map(f, batches))",
        "def f(x):\n    assert rank == 0, x\n    if len(x) == 1: dist.barrier()\nf(batches[0])\nf(batches[1])",
        "x = batches[0]\nassert rank == 0, x\nx = batches[1]",
        "x = batches[1]\nif rank:\n    x = batches[0]\n    assert rank == 0, x\ndist.barrier()",
        "[Model, Other][rank]()(batches[rank])",
    ],
    ids=["finished", "after", "counter", "continue", "library", "next call", "rebound", "branch", "class"],
)
def test_tensors_of_another_pass_or_place_are_not_compared(session, cell):
    (cause,) = failure_of(session, SHORT_LAST_BATCH + cell).report.causes
    assert cause.tensors and cause.healthy_tensors == []


@pytest.mark.parametrize(
    "cell",
    [
        "for x in [ones(1 + rank)] * 2:\n    assert rank == 0, x\n    dist.barrier()",
        "for n, x in enumerate([ones(1 + rank)] * 2):\n    assert rank == 0, x\n    if n == 0: dist.barrier()",
        "for x in [ones(1 + rank)] * 2:\n    Model()(x)",
    ],
    ids=["a collective in each pass", "equal counters", "in a forward pass"],
)
def test_tensors_of_the_same_pass_are_compared(session, cell):
    (cause,) = failure_of(session, SHORT_LAST_BATCH + cell).report.causes
    assert [(each.name, each.shape) for each in (*cause.tensors, *cause.healthy_tensors)] == [
        ("x", "[2]"),
        ("x", "[1]"),
    ]


def test_the_failing_lines_tensors_come_first_and_are_read_without_side_effects(session):
    cell = f"""
import collections
class Holder:
    calls = 0
    @property
    def computed(self): Holder.calls += 1
def run(holder, batch, more):
    {" = ".join(f"t{n}" for n in range(20))} = holder.stored = ones(1)
    %time pass
    return max(1 / 0, batch["x"].sum(), batch["absent"],
               holder.stored, holder.computed, t19, *more)
batch = collections.defaultdict(list, x=ones(2))
run(Holder(), batch, [ones(3)])"""
    (cause,) = failure_of(session, cell).report.causes
    assert [each.name for each in cause.tensors[:5]] == ["batch['x']", "holder.stored", "t19", "more[0]", "t0"]
    session.run("assert Holder.calls == 0 and list(batch) == ['x']")


def test_ddps_operations_are_labelled_by_their_purpose(session):
    def issuers(cell):
        session.run(cell)
        return {span.via for span in session.timeline()[0].spans}

    step = "model(ones(2)).sum().backward()"
    assert issuers("model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))") == {"DDP set-up"}
    assert issuers(f"{step}\n{step}") == {"DDP gradients", "DDP rebuilds its buckets"}
    assert "DDP set-up" not in issuers(f"with model.join():\n    for _ in range(1 + rank): {step}")


@pytest.mark.parametrize(
    "cell", ["x = (", "  x = 1\n y = 2\nif", "%no_such_magic", "exit()", "raise KeyboardInterrupt"]
)
def test_odd_failures_end_the_cell_and_nothing_else(session, cell):
    assert failure_of(session, cell).report.kind == "error"
    assert_works(session)


@pytest.mark.parametrize(
    "arguments",
    [
        "'gloo'",
        "'nccl', device_id=None",
        "'gloo', rank=rank, world_size=world_size",
        "init_method=f'tcp://127.0.0.1:{taken + rank}', rank=rank, world_size=world_size",
        "'gloo', init_method='file:///no/such/folder/file', rank=rank, world_size=2",
    ],
)
def test_pasted_start_up_code_joins_the_pool(session, arguments):
    session.run(
        f"""
import socket
squatter = socket.create_server(("127.0.0.1", 0))
taken = squatter.getsockname()[1]
os.environ["MASTER_PORT"] = str(taken)
for _ in range(2):
    dist.init_process_group({arguments})
    dist.all_reduce(t := ones(1))
    assert t.item() == 2
    dist.destroy_process_group()
    assert not dist.is_initialized()"""
    )
    assert_works(session)


@pytest.mark.parametrize(
    ("arguments", "blame", "numbers"),
    [("rank=rank, world_size=8", [0, 1], ("=8", "2 ranks")), ("rank=0, world_size=2", [1], ("rank=0", "is rank 1"))],
)
def test_a_contradiction_names_both_numbers(session, arguments, blame, numbers):
    error = failure_of(session, f"dist.init_process_group('gloo', {arguments})\ndist.barrier()")
    assert error.report.blame == blame
    assert all(number in str(error) for number in numbers)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_pasted_mp_spawn_is_explained(session, method):
    cell = f"""
def main(child):
    torch.distributed.init_process_group("gloo", rank=child, world_size=2)
torch.multiprocessing.start_processes(main, nprocs=1, start_method={method!r})"""
    assert "once per rank" in str(failure_of(session, cell, ranks=0))
    assert_works(session)


def test_looking_at_a_rank_keeps_no_tensor_alive(session, tmp_path):
    session.push(folder=tmp_path)
    session.submit(
        """
import gc, weakref
def work():
    activations = ones(1)
    (folder / "inside").touch()
    while not (folder / "seen").exists(): time.sleep(0.01)
    return weakref.ref(activations)
gc.disable()
try:
    held = work()
    for _ in range(500):  # a look that is under way holds it for a moment
        if held() is not None: time.sleep(0.01)
    assert held() is None
finally:
    gc.enable()""",
        ranks=0,
    )
    wait_until((tmp_path / "inside").exists)
    assert any(frame.function == "work" for frame in session.stacks()[0].frames)
    (tmp_path / "seen").touch()
    session.wait()


@pytest.mark.parametrize("how", ["{folder}/job.py", "-m job"])
def test_a_script_under_run_fails_and_exits_as_a_cell_does(session, tmp_path, how):
    (tmp_path / "job.py").write_text("import sys\nif sys.argv[1] == '1': raise ValueError('bad shard')\nsys.exit(0)")
    session.push(folder=str(tmp_path))
    cell = f"import sys\nsys.path.append(folder)\ntry:\n    %run {how} {{rank}}\nfinally:\n    sys.path.pop()\n"
    error = failure_of(session, cell + "dist.barrier()")
    assert (error.report.kind, error.report.blame) == ("error", [1]) and "bad shard" in str(error)


def test_an_exit_with_status_zero_ends_the_cell_well(session):
    assert session.run("import sys\nprint('before')\nsys.exit(0)\nprint('after')").stdout[1] == "before\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="needs ExceptionGroup")
def test_the_members_of_an_exception_group_are_shown(session):
    error = failure_of(
        session, "raise ExceptionGroup('a', [KeyError('la' + 'bel'), ExceptionGroup('b', [OSError(6 * 7)])])"
    )
    assert "KeyError: 'label'" in str(error) and "OSError: 42" in str(error)


@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("raise SystemExit(5)", 5), ("dist.barrier()", 1)])
def test_a_forked_child_ends_with_the_cell_and_cannot_pass_for_its_rank(session, ending, status):
    cell = f"if (child := os.fork()) == 0: {ending}\nelse: print(os.waitstatus_to_exitcode(os.wait4(child, 0)[1]))"
    assert session.run(cell, timeout=PATIENCE).stdout == {0: f"{status}\n", 1: f"{status}\n"}
    assert_works(session)


@pytest.mark.parametrize("surrogate", ["\\ud800", "\\udcff"])
def test_a_lone_surrogate_is_shown_as_a_question_mark(session, surrogate):
    result = session.run(f"class Odd:\n    def __repr__(self): return 'a{surrogate}é'\nprint(Odd())\nOdd()")
    assert (result.stdout[0], result.results[0]) == ("a?é\n", "a?é")
    assert surrogate in str(failure_of(session, "raise ValueError(Odd())"))


def test_a_result_whose_repr_raises_says_so(session):
    assert "ZeroDivisionError" in session.run("class Shy:\n    def __repr__(self): 1 / 0\nShy()").stderr[0]


@pytest.mark.parametrize("method", ["__str__", "__getattr__", "__bool__", "__eq__"])
def test_an_exception_that_cannot_be_looked_at_is_still_reported(session, method):
    cell = f"class Shy(Exception):\n    def {method}(*_): 1 / 0\nif rank: raise Shy() from Shy()\ndist.barrier()"
    (cause,) = failure_of(session, cell).report.causes
    assert (cause.ranks, cause.frames[-1].line) == ([1], 3)


@pytest.mark.parametrize(
    ("cell", "line"),
    [
        ("%%time\nx = 1\nx / rank", 3),
        ("%%capture kept\n\nx = 1\nx / rank;", 4),
        ("%%prun -q\nx = 1\nx = x / rank", 3),
        ("%%capture\n%%time\n1 / rank", 3),
        ("x = 1\n%time x / rank", 2),
        ("x = 1\n%prun -q x / rank", 2),
    ],
)
def test_an_error_under_a_magic_keeps_its_line(session, cell, line):
    error = failure_of(session, cell)
    (cause,) = error.report.causes
    assert error.report.blame == [0] and "ZeroDivisionError" in str(error) and "_magic" not in str(error)
    assert [(f.line, f.source) for f in cause.frames if f.user] == [(line, cell.splitlines()[-1])]


def test_magics_that_wrap_a_cell_do_their_own_job_too(session):
    assert session.run("%%time\nx = 6\nx * 7").results[0] == "42"
    assert session.run("%%time\nx * 7;").results == session.run("x * 7;  # quiet").results == {}
    assert session.run("7  # shown;").results[0] == "7"
    assert "SystemExit" in str(failure_of(session, "%%prun -q\nraise SystemExit(3)"))
    assert "Wall time" in session.run("%%time\n!true").stdout[0]
    failure_of(session, "%%capture kept\nprint('so far')\n1 / 0")
    assert session.run("kept.stdout").results[0] == "'so far\\n'"


def test_settings_that_live_in_context_variables_last_from_cell_to_cell(pool):
    session = pool(2)
    session.run("import decimal, numpy\nnumpy.set_printoptions(precision=2)\ndecimal.getcontext().prec = 3")
    with pytest.raises(nbdist.RankError):
        session.run("numpy.seterr(divide='raise')\nassert rank")
    session.run("seen = str(numpy.array([1 / 3])), str(decimal.Decimal(1) / 3), numpy.geterr()['divide']")
    assert session.pull("seen") == [("[0.33]", "0.333", "raise")] * 2
