"""Profiles of real ranks. Each planted cause is far larger than a busy machine's noise, and no test asserts a gain."""

import json
import textwrap

import pytest

import nbdist
from nbdist._launch import registry
from nbdist._protocol import clients
from nbdist._protocol.report import Report
from support import table, wait_until
from support.scripts import finish, launch, started, write
from support.slow_training import CAUSES, GET_BATCH, PRELUDE, Cause, prepare

SLOW = "def think():\n    time.sleep(0.15 * rank)\n"
LOOP = """
def one_step(step):
    learn(torch.randn(1, 8))
    think()
"""


@pytest.fixture
def session(warm_pool):
    session = warm_pool(2)
    session.run(f"{PRELUDE}\n{SLOW}\n{LOOP}\nbuild()")
    return session


def finding(report, code):
    return next(each for each in report.bottlenecks if each.code == code)


def seconds_in(report, phase, rank=0):
    (times,) = (times for times in report.profile.by_rank if rank in times.ranks)
    return times.seconds[report.profile.phases.index(phase)]


@table(
    "cause",
    {
        "loader": CAUSES["loader without workers"],
        "generator": CAUSES["own generator of batches"],
        "get_batch": Cause("input", 2, GET_BATCH, mentions=("get_batch",)),
        "backward": CAUSES["module slow backward"],
        "evaluation": CAUSES["rank 0 evaluates every fifth step"],
        "checkpoint": CAUSES["checkpointed module slow"],
        "FSDP2": CAUSES["module slow under FSDP2"],
    },
)
def test_a_planted_cause_is_named(session, cause):
    prepare(session, cause, bug=True)
    found = finding(session.run("train(11)", profile=True).report, cause.code)
    assert cause.ranks in (None, tuple(found.ranks))
    assert [word for word in cause.mentions if word not in found.text] == []


@table(
    "loop, phase",
    {
        "a loss in a function": ("loss = slow(model(x))\nloss.sum().backward()", "forward"),
        "a model without modules": ("slow(x @ model.module.head.weight).sum().backward()", "forward"),
        "a bare call before backward": ("loss = model(x).sum()\ntime.sleep(0.1)\nloss.backward()", "other"),
        "an evaluation in the loop": ("learn(x)\nwith torch.no_grad():\n    for _ in range(4): model(x)", "other"),
    },
)
def test_the_loops_own_lines_count_by_what_they_do(session, loop, phase):
    session.run("def slow(value):\n    time.sleep(0.1)\n    return value\nx = torch.randn(8, 8)")
    body = textwrap.indent(f"{loop}\noptimizer.step()", "    ")
    report = session.run(f"for _ in range(6):\n{body}", profile=True).report
    assert seconds_in(report, phase) > 0.07  # a sleep is never cut short


def test_a_profile_changes_no_result_and_leaves_nothing_behind(session):
    run = """
torch.manual_seed(rank)
random.seed(rank)
use(DDP(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.ReLU(inplace=True), nn.Linear(8, 8))))
for x in DataLoader(Rows(96, 0.002), batch_size=8, shuffle=True):
    learn(x)
[p.tolist() for p in model.parameters()], random.random(), torch.rand(1).item()
"""
    state = "nn.Module.__call__, len(gc.callbacks), len(model._forward_hooks)"
    plain = session.run(run)
    before = session.run(state).results
    profiled = session.run(run, profile=True)
    assert profiled.results == plain.results
    assert plain.report.profile is None and profiled.report.profile.steps > 4
    assert session.run(state).results == before
    sampling = "import sys, traceback\nany('sampler.py' in e.filename for f in sys._current_frames().values() for e in traceback.extract_stack(f))"  # noqa: E501
    wait_until(lambda: set(session.run(sampling).results.values()) == {"False"})


def test_a_signals_exception_during_a_collection_is_not_swallowed(session):
    code = """
import _thread, signal
class Raises:
    __del__ = staticmethod(__import__("functools").partial(_thread.interrupt_main, signal.SIGUSR1))
def handler(*_):
    raise TimeoutError
old = signal.signal(signal.SIGUSR1, handler)
try:
    cycle = Raises()
    cycle.itself = cycle
    del cycle
    gc.collect()
    outcome = "swallowed"
except TimeoutError:
    outcome = "raised"
signal.signal(signal.SIGUSR1, old)
outcome
"""
    assert set(session.run(code, profile=True).results.values()) == {"'raised'"}


def test_compiling_is_kept_apart_and_a_profile_causes_none(session):
    session.run("""
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    time.sleep(0.5)
    return graph
layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
layers[1].register_forward_hook(lambda module, inputs, output: output + 1)
use(torch.compile(layers, backend=backend, fullgraph=True, dynamic=False))
learn(torch.randn(1, 8))
""")
    report = session.run("for step in range(12): learn(torch.randn(1 + step // 8, 8))", profile=True).report
    assert "compiling (" in report.profile.notes[0]
    session.run("learn(torch.randn(1, 8)); learn(torch.randn(2, 8))")
    assert session.pull("len(graphs)") == [2, 2]


@table(
    "loop, says",
    {
        "inference": ("with torch.no_grad():\n    for _ in range(8): model(torch.randn(1, 8))", "each forward pass"),
        "no optimizer": ("for _ in range(8): model(torch.randn(1, 8)).sum().backward()", "each backward pass"),
        "no model": ("dist.barrier()", "no rank took a step"),
    },
)
def test_a_cell_without_an_optimizer_says_what_it_has_counted(session, loop, says):
    profile = session.run(loop, profile=True).report.profile
    assert says in " ".join([profile.summary, *profile.notes])


def test_a_step_too_long_to_keep_still_counts(session):
    code = """
small = nn.Linear(1, 1)
for step in range(8):
    learn(torch.randn(1, 8))
    if step == 5:
        time.sleep(0.8)
        for _ in range(17_000): small(torch.ones(1))
"""
    assert seconds_in(session.run(code, profile=True).report, "other") > 0.8 / 8


def test_memory_that_grows_is_traced_to_its_variable(session):
    code = """
def evaluate(keep):
    losses = []
    for step in range(40):
        learn(torch.randn(1, 8))
        losses.append(keep((weights * torch.ones(1 << 18)).exp().sum()))
    return losses
weights = torch.zeros(1, requires_grad=True)
"""
    (text,) = session.run(code + "kept = evaluate(lambda loss: loss)", profile=True).report.profile.growth
    assert "ranks 0-1, by 2 MiB a step. `losses` holds it through its tensors' graphs" in text
    inventory = session.show()
    assert next(each.bytes for each in inventory.variables[0] if each.name == "kept") // 2**20 == 80
    assert inventory.memory[0].activations // 2**20 == 80
    assert session.run("kept = evaluate(float)", profile=True).report.profile.growth == []


def test_counting_activations_recomputes_nothing_and_leaves_the_weights_to_the_model(session):
    session.run("""
from torch.utils.checkpoint import checkpoint
calls = []
layer = nn.Linear(1024, 1024)
def block(x):
    calls.append(1)
    return layer(x).exp()
loss = checkpoint(block, layer(torch.ones(64, 1024)), use_reentrant=False).sum()
""")
    size = next(each.bytes for each in session.show().variables[0] if each.name == "loss")
    assert 64 * 4096 <= size < 1024 * 4096
    assert session.pull("calls") == [[1], [1]]


def test_a_running_cell_is_profiled_again_and_again_and_goes_on(session, tmp_path):
    session.submit("train(10**6)")
    first = session.profile(steps=3, trace=tmp_path / "trace.json", kernels=True)
    assert finding(first, "straggler").ranks == [1] and "`think`" in finding(first, "straggler").text
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {"think", "forward", "backward", "waiting", "all_reduce", "aten::addmm"} <= {each["name"] for each in events}
    kernel = next(each for each in events if each["name"] == "aten::addmm" and each["pid"] == 1)
    passes = [each for each in events if each["name"] == "forward" and each["pid"] == 1]
    assert any(each["ts"] - 1000 <= kernel["ts"] <= each["ts"] + each["dur"] + 1000 for each in passes)

    session.pause()
    with pytest.raises(nbdist.OptionError, match="paused"):
        session.profile()
    session.run("def think():\n    time.sleep(0.15 * (1 - rank))")
    session.resume()
    assert finding(session.profile(steps=3), "straggler").ranks == [0]
    wait_until(lambda: session.peek("nn.Module.__call__.__name__") == ["_wrapped_call_impl"] * 2)
    assert session.interrupt()


def test_a_stopped_cell_has_its_profile_without_its_pause(session):
    session.submit("steps = 0\nwhile True:\n    one_step(0)\n    steps += 1", profile=True)
    wait_until(lambda: session.ranks_that_define("steps") == [0, 1] and session.peek("steps", 1) >= 3)
    session.pause()
    session.run("def other_work():\n    time.sleep(0.5)\nother_work()\nlearn(torch.randn(1, 8))")
    session.resume()
    wait_until(lambda: session.peek("steps", 1) >= 10)
    session.interrupt()
    report = session.profile()
    assert finding(report, "straggler").ranks == [1]
    assert "other_work" not in str(report.profile.functions)


def test_a_cell_that_takes_no_step_is_refused_in_time(session):
    session.submit("time.sleep(1000)")
    with pytest.raises(nbdist.OptionError, match=r"too few steps have ended in 0\.3 s"):
        session.profile(timeout=0.3)
    session.interrupt()


def test_a_later_profile_takes_the_place_of_one_that_nobody_waits_for(session):
    session.submit("train(10**6)")
    abandoned = session._connection.begin(clients.TakeProfile(10**6, 1000, False))
    assert session.profile(steps=3).profile.steps >= 3
    with pytest.raises(nbdist.OptionError, match="has taken this one's place"):
        abandoned.result()
    session.interrupt()


def test_phases_that_have_left_the_record_are_not_drawn_as_other(session):
    session.run("for x in DataLoader(range(9000), batch_size=None): pass\ndist.barrier()")
    assert session.timeline()[0].phases[0].phase == "unrecorded"


def test_the_timeline_has_the_phases_without_a_profile(session):
    session.run("for x in DataLoader(Rows(3, 0.2)):\n    learn(x)\ngc.collect()")
    phases = session.timeline()[0].phases
    assert {span.phase for span in phases} == {"data", "forward", "backward", "optimizer", "gc"}
    assert sum(span.ended - span.began for span in phases if span.phase == "data") >= 0.6


def test_magics(notebook):
    notebook.run(f"%%distributed\n{PRELUDE}\nbuild()")
    assert "no cell is running" in notebook.attempt("%dist_profile").text
    for line, says in {
        "%dist_profile --steps 1": "from 3 up",
        "%dist_profile --kernels": "--trace FILE",
        "%%distributed --trace /no/such/folder/t.json\n1": "cannot write the trace",
        "%%distributed --trace t.json --background\n1": "Use %dist_profile --trace FILE",
    }.items():
        assert says in notebook.attempt(line).text

    slow = "for x in DataLoader(Rows(9, 0.2)):\n    learn(x)"
    cell = notebook.run(f"%%distributed --trace t.json\n{slow}")
    assert cell.report["bottlenecks"][0]["code"] == "input"
    assert "Loading data in workers would make it" in cell.text and "Wrote t.json" in cell.text
    assert notebook.run("%dist_profile").report["bottlenecks"] == cell.report["bottlenecks"]
    assert "Loading data took" in notebook.run("%dist_timeline").text

    notebook.run("%%distributed\nfrom nbdist._training.profile import profiler\nprofiler.SECONDS_OF_A_LONG_CELL = 0")
    assert "of its time to waiting for data. --profile says" in notebook.run(f"%%distributed\n{slow}").text
    assert "--profile" not in notebook.run(f"%%distributed --ignore slow\n{slow}").text


def test_a_script_shows_its_profile(notebook):
    (notebook.folder / "loads.py").write_text(
        "import time, torch\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight])\n"
        "for x in torch.utils.data.DataLoader(range(10), collate_fn=lambda items: time.sleep(0.03) or 1):\n"
        "    (weight * x).backward(); optimizer.step()"
    )
    cell = notebook.run("%dist_run --profile loads.py")
    assert cell.report["bottlenecks"][0]["code"] == "input" and "loads.py, line 4" in cell.text


FRAMEWORKS = {
    "Trainer": """
from transformers import Trainer, TrainingArguments
class Model(Net):
    def forward(self, x):
        return {"loss": super().forward(x).mean()}
arguments = TrainingArguments(
    folder, max_steps=9, per_device_train_batch_size=1, gradient_accumulation_steps=2, use_cpu=True, report_to=[],
    save_strategy="no", disable_tqdm=True, ddp_backend="gloo",
)
Trainer(Model(forward=0.8 * rank), arguments, lambda rows: {"x": torch.stack(rows)}, Rows(64, 0.02)).train()
""",
    "Lightning": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net(forward=1.6 * rank)
    def training_step(self, x):
        return self.net(x).mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)
lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=9, logger=False, enable_checkpointing=False
).fit(Model(), DataLoader(Rows(64, 0.04)))
""",
}


@table("code", FRAMEWORKS)
def test_frameworks_need_no_change(pool, tmp_path, code):
    session = pool(2)
    session.push(folder=str(tmp_path))
    report = session.run(PRELUDE + code, profile=True).report
    straggler = finding(report, "straggler")
    assert straggler.ranks == [1] and ".attention`" in straggler.text
    assert seconds_in(report, "data") > 0.03 and seconds_in(report, "optimizer") > 0


SCRIPT = f"{PRELUDE}\n{SLOW}\n{LOOP}\ndist.init_process_group('gloo')\nbuild()\n"


def test_nbdist_run_prints_the_profile_and_reports_it(tmp_path):
    known_to_the_compiler = "rank or print(torch._dynamo.variables.nn_module.unpatched_nn_module_call.__name__)"
    write(tmp_path, f"{SCRIPT}train(9)\ndist.destroy_process_group()\n{known_to_the_compiler}")
    done = launch(tmp_path, "-n", "2", "--profile", "--trace", "t.json", "--report", "r.json", "job.py")
    assert (done.returncode, done.stdout) == (0, b"_wrapped_call_impl\n")
    assert done.stderr.count("A step takes") == 1 and "in `think`" in done.stderr
    assert finding(Report.from_json(json.loads((tmp_path / "r.json").read_text())), "straggler").ranks == [1]
    assert {event["pid"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]} == {1, 2}


def test_a_job_that_is_only_looked_at_can_be_profiled(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    loop = """
print("ready", flush=True)
stop = torch.zeros(1)
while not stop:
    one_step(0)
    stop += os.path.exists("go")
    dist.all_reduce(stop)
"""
    write(tmp_path, SCRIPT + loop)
    with started(tmp_path, "-n", "2", "job.py") as process:
        assert process.stdout.readline().startswith(b"ready")
        (job,) = registry.running_jobs()
        with nbdist.attach(job.name, quiet=True) as session:
            assert finding(session.profile(steps=3), "straggler").ranks == [1]
        (tmp_path / "go").touch()
        done = finish(process)
    assert done.returncode == 0 and "A step takes" not in done.stderr


def test_a_job_that_is_ended_by_a_signal_has_its_profile(tmp_path):
    write(tmp_path, SCRIPT + "train(12)\nprint('trained', flush=True)\ntrain(10**6)")
    with started(tmp_path, "-n", "2", "--profile", "job.py") as process:
        assert process.stdout.readline().startswith(b"trained")
        process.terminate()
        assert finish(process).stderr.count("in `think`, at") == 1
