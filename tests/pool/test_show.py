"""%dist_show: every slice that it names is checked against the data that the rank really holds."""

import re

import pytest

import nbdist
from nbdist._protocol.report_text import report_text
from nbdist._views.memory import inventory_view
from nbdist._views.report_html import report_html
from nbdist._views.sharding import sharding_view
from support import wait_until
from support.faults import failure_of

PRELUDE = """
import copy, os, time
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

def build(hidden=10):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, hidden), nn.ReLU(), nn.Linear(hidden, 3))

def step(model, optimizer):
    model(torch.ones(2, 6)).sum().backward()
    optimizer.step()

def check(shown, wholes, parts):
    assert set(shown) == set(wholes)
    for name, by_rank in shown.items():
        shard, expected = by_rank[rank], wholes[name]
        assert shard.shape == expected.shape and shard.local_shape == parts[name].shape, name
        expected = expected.flatten() if shard.is_flat else expected
        for dimension, runs in enumerate(shard.ranges):
            indices = [index for start, stop in runs for index in range(start, stop)]
            expected = expected.index_select(dimension, torch.tensor(indices, dtype=torch.long))
        assert torch.equal(expected, parts[name]), name

def locals_in(named):
    return {name: tensor.to_local() for name, tensor in dict(named).items()}

line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
"""
TENSOR_PARALLEL = "parallelize_module(model, {}, {{'0': ColwiseParallel(), '2': RowwiseParallel()}})"


@pytest.fixture
def session(warm_pool):
    session = warm_pool(4)
    session.run(PRELUDE)
    return session


def checked(session, name, wholes, parts):
    """Return the view's text, once the ranks have compared its slices with their data."""
    sharding = session.show(name)
    session.push(shown=sharding.tensors)
    session.run(f"check(shown, {wholes}, {parts})")
    return text_of(sharding)


def text_of(sharding):
    return re.sub(" +", " ", sharding_view(sharding).text)


@pytest.mark.parametrize(
    ("hidden", "spread", "said"),
    [
        (10, "fully_shard(model, mesh=line)", ["rank 3 [9:10, :] local [1, 6]", "rank 3 nothing", "Shard(0)"]),
        (10, "fully_shard(model, mesh=grid)", ["dp: Replicate(), tp: Shard(0)", "ranks 1, 3 [5:10, :]", "0-1 | 2-3"]),
        (12, TENSOR_PARALLEL.format("line"), ["rank 1 [:, 3:6]", "Whole on each of ranks 0-3: Replicate()"]),
        (10, TENSOR_PARALLEL.format("grid['tp']"), ["2 meshes of tp 2: ranks 0-1; ranks 2-3"]),
        (10, TENSOR_PARALLEL.format("grid['tp']") + "\nfully_shard(model, mesh=grid['dp'])", ["rank 2 [3:5, :]"]),
    ],
    ids=["FSDP2", "HSDP", "tensor parallel", "a slice of a mesh", "2-D"],
)
def test_the_slices_of_a_model_are_true(session, hidden, spread, said):
    session.run(f"model = build({hidden})\n{spread}")
    text = checked(session, "model", f"dict(build({hidden}).named_parameters())", "locals_in(model.named_parameters())")
    assert [each for each in said if each not in text] == [], text


def test_the_slices_of_dtensors_are_true(session):
    session.run("""
from torch.distributed.tensor.placement_types import _StridedShard
layouts = [[Shard(0), Shard(0)], [Shard(1), Shard(0)], [Shard(2), Replicate()], [Shard(-1), Shard(1)]]
wholes = {f"{n}.{m}": torch.arange(6.0 * n).view(n, 3, 2) for n in (1, 5, 8) for m in range(4)}
spread = {name: distribute_tensor(whole, grid, layouts[int(name[-1])]) for name, whole in wholes.items()}
wholes["strided"] = torch.arange(16.0)
spread["strided"] = distribute_tensor(wholes["strided"], line, [_StridedShard(0, split_factor=2)])
wholes["turned"] = torch.arange(4.0)
spread["turned"] = distribute_tensor(wholes["turned"], DeviceMesh("cpu", [[0, 2], [1, 3]]), layouts[0])
""")
    text = checked(session, "spread", "wholes", "locals_in(spread)")
    assert "rank 1 [2:4 and 10:12]" in text and "ranks 0,2 | 1,3" in text


def test_no_slice_is_claimed_without_evidence(session):
    session.run("""
partial = DTensor.from_local(torch.ones(4), line, [Partial()])
odd = DTensor.from_local(torch.ones([2, 3, 2, 1][rank]), line, [Shard(0)], shape=(8,), stride=(1,))
unequal = DTensor.from_local(torch.ones(1 + rank), line, [Shard(0)])
few = distribute_tensor(torch.ones(4), DeviceMesh("cpu", [1, 2]), [Shard(0)])
""")
    assert "Partial(sum)" in (text := text_of(session.show("partial"))) and "Whole" not in text
    for name in ("odd", "unequal"):
        assert [shard.ranges for shard in session.show(name).tensors[name].values()] == [None] * 4
        assert "not known" in text_of(session.show(name))
    assert "ranks 0, 3 nothing" in text_of(session.show("few"))


@pytest.mark.parametrize("original", [False, True], ids=["flat", "use_orig_params"])
def test_the_slices_of_fsdp1_are_true(session, original):
    session.run(f"""
model = FullyShardedDataParallel(build(), device_id=device, use_orig_params={original})
flat = model._handle.flat_param
parts = {{
    name: flat.detach()[part.offset_in_shard :][: part.numel_in_shard or 0]
    for name, part in zip(flat._fqns, flat._shard_param_infos)
}}""")
    text = checked(session, "model", "dict(build().named_parameters())", "parts")
    assert "FSDP FULL_SHARD" in text and "flatten()[0:" in text
    session.run("optimizer = torch.optim.Adam(model.parameters())\nstep(model, optimizer)")
    weight = session.show("model").tensors["0.weight"]
    state = session.show("optimizer").tensors["0.weight.exp_avg"]
    assert {rank: shard for rank, shard in weight.items() if shard.elements}.items() <= state.items()
    assert session.show("model.module[0]").tensors["weight"] == weight
    assert session.show("model.module[0].weight").tensors.popitem()[1] == weight
    assert all(4 * 26 <= each.parameters < 4 * 2 * 26 for each in session.show().memory)


def test_an_optimizer_is_shown_under_its_models_names(session):
    session.run("model = fully_shard(build(), mesh=line)\noptimizer = torch.optim.Adam(model.parameters())")
    assert "holds no state" in text_of(session.show("optimizer"))
    session.run("""
step(model, optimizer)
moments = ("exp_avg", "exp_avg_sq")
state = {f"{name}.{key}": optimizer.state[p][key] for name, p in model.named_parameters() for key in moments}
""")
    first = session.show().memory[0]
    assert first.parameters == first.gradients == 4 * 32 and first.optimizer == 2 * first.parameters + 4 * 4
    checked(session, "optimizer", "{name: each.full_tensor() for name, each in state.items()}", "locals_in(state)")


def test_gathered_parameters_are_shown_as_their_shards(session):
    session.run("model = fully_shard(build(), mesh=line)")
    before = session.show("model").tensors
    session.run("model.unshard()")
    assert (now := session.show("model")).tensors == before and "gathered" in text_of(now)
    assert session.show("model[0].weight").tensors["model[0].weight"] == before["0.weight"]


def test_ddp_and_zero(session):
    session.run("""
from torch.distributed.optim import ZeroRedundancyOptimizer
class Trainer: ...
trainer = Trainer()
trainer.model = nn.parallel.DistributedDataParallel(build(), gradient_as_bucket_view=True)
zero = ZeroRedundancyOptimizer(trainer.model.parameters(), torch.optim.Adam)
step(trainer.model, zero)
mine = {name: p.nbytes for name, p in trainer.model.named_parameters() if p in zero.optim.state}
""")
    for name in ("trainer.model", "trainer", "trainer.model.module[0].weight"):
        assert "Whole on each of ranks 0-3: replicated by DDP" in text_of(session.show(name))
    mine, shown = session.pull("mine"), session.show("zero")
    for rank, names in enumerate(mine):
        assert all(list(shown.tensors[f"{name}.exp_avg"]) == [rank] for name in names)
        assert f"Whole on rank {rank}: ZeRO" in text_of(shown)
    expected = [(4 * 103, 4 * 103, 2 * sum(own.values()) + 4 * len(own)) for own in mine]
    assert [each.parts[:3] for each in session.show().memory] == expected


def test_pipeline_stages_and_a_ranks_own_values(session):
    session.run("""
from torch.distributed.pipelining import PipelineStage
layers = nn.ModuleDict({str(n): nn.Linear(2 + rank, 2) for n in (2 * rank, 2 * rank + 1)})
stage = PipelineStage(layers, rank, 4, device)
if rank: own = torch.ones(3, device="meta")
""")
    assert "Whole on rank 2: pipeline stage 2\n [2, 4] float32 on cpu {4-5}.weight" in text_of(session.show("layers"))
    assert "submod.{6-7}.bias" in text_of(session.show("stage"))
    text = text_of(session.show("own"))
    assert "Rank 0: `own` is not defined" in text and "Whole on each of ranks 1-3\n [3] float32 on meta" in text


def test_what_cannot_be_shown_is_refused_with_the_reason(session):
    session.run("model, number = fully_shard(build(), mesh=line), 3")
    refused = {
        "nothing": "`nothing` is not defined",
        "model.typo": "no attribute 'typo'",
        "number": "holds no tensor",
        "a b": "name one value",
        "model[0].weight.full_tensor()": "communicate",
    }
    for name, reason in refused.items():
        with pytest.raises(nbdist.OptionError, match=reason):
            session.show(name)


def test_memory_counts_shared_storage_once(session):
    session.run("""
del line, grid
model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
model[1].weight = model[0].weight
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
step(model, optimizer)
data = torch.ones(100 * (rank + 1))
views = {"half": data[50:], "weight": model[0].weight.detach(), "sparse": torch.ones(1).to_sparse()}
unborn, text = [nn.LazyLinear(2), torch.ones(9, device="meta")], "<b>"
""")
    inventory = session.show()
    assert [each.parts for each in inventory.memory] == [(144, 144, 144, 0, 400 * (rank + 1) + 12) for rank in range(4)]
    sizes = {variable.name: variable.bytes for variable in inventory.variables[1]}
    assert (sizes["data"], sizes["model"], sizes["optimizer"]) == (800, 144, 144) and "nn" not in sizes
    view = inventory_view(inventory)
    assert "Rank 3 holds the most" in view.text and "&lt;b&gt;" in view.html


def test_it_works_while_ranks_wait_and_names_one_that_cannot_answer(session, tmp_path):
    session.submit(f"""
def train():
    inner = fully_shard(build(), mesh=line)
    while rank == 0 and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
    inner(torch.ones(2, 6))
train()""")
    wait_until(lambda: [row.state for row in session.status()] == ["running", "waiting", "waiting", "waiting"])
    wait_until(lambda: "time.sleep" in str(session.stacks()[0].frames))
    wait_until(lambda: all("inner(" in str(stack.frames) for stack in session.stacks()[1:]))
    assert len(session.show("inner").tensors["0.weight"]) == 4
    assert all(each.parameters for each in session.show().memory)
    session.signal("SIGSTOP", 0)
    try:
        wait_until(lambda: session.status()[0].state == "stopped")
        assert "Rank 0: no answer" in text_of(session.show("inner"))
        assert "Rank 0: no answer" in inventory_view(session.show()).text
    finally:
        session.signal("SIGCONT", 0)
    (tmp_path / "go").touch()
    session.wait()


def answered_by_all(session, *expression):
    """None if a rank has missed the limit of a look, as it may on a busy machine."""
    shown = session.show(*expression)
    return None if any("no answer" in reason for reason in shown.absent.values()) else shown


def test_looking_at_a_model_in_training_never_sees_half_a_change(session, tmp_path):
    session.run("model = build()\nfor part in (model[0], model[2], model): fully_shard(part, mesh=line)")
    before = session.show("model").tensors
    session.submit(f"""
optimizer, done = torch.optim.Adam(model.parameters()), torch.zeros(1)
while not done:
    optimizer.zero_grad()
    step(model, optimizer)
    dist.all_reduce(done := torch.tensor([float(os.path.exists({str(tmp_path / "done")!r}))]))""")
    try:
        for _ in range(15):
            assert wait_until(lambda: answered_by_all(session, "model")).tensors == before
            assert wait_until(lambda: answered_by_all(session)).absent == {}
    finally:
        (tmp_path / "done").touch()
    session.wait()


def test_running_out_of_memory_reports_where_it_had_gone(session):
    cell = """
del line, grid
def fill():
    model, activations = build(), torch.ones(1000)
    torch.empty(1 << (60 if rank == 2 else 1), dtype=torch.uint8)
fill()"""
    report = failure_of(session, cell).report
    assert [(each.rank, each.parts) for each in report.memory] == [(2, (412, 0, 0, 0, 4000))]
    assert "412 B" in report_text(report) and "412 B" in report_html(report)
    assert nbdist.Report.from_json(report.to_json()) == report
    assert failure_of(session, "1 / 0").report.memory == []


def test_the_size_of_an_uneven_shard_is_that_of_its_padded_memory(session):
    session.run("model = fully_shard(nn.Linear(8, 5, bias=False), mesh=line)")
    assert session.pull("model.weight.to_local().nbytes") == [64, 64, 32, 0]
    inventory = session.show()
    sizes = [each.bytes for rank in range(4) for each in inventory.variables[rank] if each.name == "model"]
    assert sizes == session.pull("model.weight.to_local().untyped_storage().nbytes()") == [64] * 4
    assert "includes its padding" in inventory_view(inventory).text
