"""Push, pull and diff."""

import threading

import numpy
import pytest
import torch

import nbdist
from nbdist._protocol.listener import Listener
from nbdist._transport import values
from nbdist._views import comparison_view
from support import faults, wait_until
from support.pools import log_of


@pytest.fixture
def session(warm_pool):
    return warm_pool(3)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0, dtype=torch.bfloat16),
        torch.arange(6.0).requires_grad_(),
        torch.nn.Parameter(torch.ones(2)),
        torch.arange(24).view(2, 3, 4).permute(2, 0, 1),
        torch.arange(24).view(4, 6)[1:, ::2],
        torch.ones(1).expand(3, 2),
        torch.tensor(True),
        torch.empty(0, 3),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(3).to_sparse(),
    ],
)
def test_tensors_go_there_and_back(session, tensor):
    session.push(t=tensor)
    back = session.pull("t", 1)
    torch.testing.assert_close(back, tensor, rtol=0, atol=0)
    assert (type(back), back.requires_grad) == (type(tensor), tensor.requires_grad)


def test_what_arrives_is_writable_and_apart(session):
    array = numpy.arange(6.0).reshape(2, 3).T
    session.push(a=array, t=torch.zeros(2))
    session.run("a += rank\nt += rank")
    assert [(a - array).max() for a in session.pull("a")] == [0, 1, 2]
    assert session.pull("t", 2).add_(1).tolist() == [3, 3]


def test_a_push_of_several_chunks_arrives_whole_and_writable(session):
    sizes = (0, 3, 5_000_001, 1, 4_194_304, 0, 700_000)
    tensors = [torch.arange(size, dtype=torch.int32) + index for index, size in enumerate(sizes)]
    session.push(tensors=tensors)
    session.run("for tensor in tensors: tensor += rank")
    for rank, theirs in enumerate(session.pull("tensors")):
        assert all(torch.equal(ours + rank, each) for ours, each in zip(tensors, theirs, strict=True))


def test_a_transfer_leaves_its_source_resizable_as_fsdp_needs(session):
    session.push(moved=(original := torch.ones(10)))
    session.pull("moved")
    session.run("moved.untyped_storage().resize_(0)")
    assert original.resize_(1000).numel() == 1000


def test_a_value_larger_than_one_chunk_comes_with_progress(session, monkeypatch):
    shown = []
    monkeypatch.setattr(Listener, "progress", lambda self, text: shown.append(text))
    session.run("big = [torch.arange(9_000_000, dtype=torch.int32), torch.arange(5)]", ranks=0)
    first, second = session.pull("big", 0)
    assert torch.equal(first, torch.arange(9_000_000, dtype=torch.int32))
    assert second.tolist() == [0, 1, 2, 3, 4]
    assert "Receiving from rank 0: 17 MB of 36 MB…" in shown


def test_an_optimizer_still_points_at_its_model(session):
    model = torch.nn.Linear(2, 1)
    session.push(model=model, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    session.run("model(torch.ones(2)).backward()\noptimizer.step()\nstate = model.state_dict()")
    torch.testing.assert_close(session.pull("state", 0)["weight"], model.weight.detach() - 1)


def test_views_of_one_storage_stay_views(session):
    flat = torch.arange(12.0)
    grid, bits = flat[2:].view(2, 5).t(), torch.nn.Parameter(flat.view(torch.int16)[7:9], requires_grad=False)
    session.push(flat=flat, views=[grid, bits], same=flat.detach())
    session.run("flat += rank")
    back = session.pull_many(["flat", "views", "same"], 2)
    for tensor in (flat, back["flat"]):
        tensor *= -1
    flat -= 2
    assert all(map(torch.equal, [*back["views"], back["same"]], [grid, bits, flat]))
    assert type(back["views"][1]) is torch.nn.Parameter


def test_slices_that_do_not_overlap_leave_the_rest_of_their_storage_behind():
    large = torch.zeros(100_000)
    assert sum(map(len, values.dump({"ends": [large[:2], large[1:3], large[-2:]]}, {}))) < 2000


def test_scatter_splits_the_first_dimension(session):
    session.push(t=torch.arange(7), words=list("abc"), scatter=True)
    assert [share.tolist() for share in session.pull("t")] == [[0, 1, 2], [3, 4], [5, 6]]
    assert session.pull("words") == [["a"], ["b"], ["c"]]
    for value in (3, {"a": 1}, torch.tensor(1)):
        with pytest.raises(nbdist.OptionError, match="cannot scatter `x`"):
            session.push(x=value, scatter=True)


def test_distributed_values_are_pulled_whole(session):
    session.run(
        faults.PRELUDE + faults.FSDP_MODEL + "state, flat, ddp = model.state_dict(), weights(model), DDP(build())"
    )
    state = session.pull("state", 1)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    assert torch.equal(torch.cat([tensor.flatten() for tensor in state.values()]), session.pull("flat", 0))
    assert type(session.pull("ddp", 0)) is torch.nn.Sequential


def test_a_failed_transfer_names_variable_and_rank_and_changes_nothing(session):
    session.run("import threading\ngood = 'old'\nbad = threading.Lock() if rank == 1 else 0\nif rank: partial = 1")
    with pytest.raises(nbdist.OptionError, match="`bad` cannot be pickled"):
        session.push(good="new", bad=threading.Lock())
    with pytest.raises(nbdist.RankError, match="on rank 1, `bad` cannot be pickled"):
        session.pull("bad")
    with pytest.raises(nbdist.RankError, match="on rank 0, `partial` is not defined"):
        session.pull("partial")

    class FailsOnRankTwo:
        def __reduce__(self):
            return eval, ("1 / (2 - int(__import__('os').environ['RANK']))",)

    with pytest.raises(nbdist.RankError, match="rank 2"):
        session.push(good="new", odd=FailsOnRankTwo())
    assert session.pull("good") == ["old"] * 3


TRAINED = """
import os, time
class Net(torch.nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        trouble()
def trouble(): pass
torch.manual_seed(rank)
model, step = Net(2, 1), rank
optimizer = torch.optim.SGD(model.parameters(), 0.1 * (rank + 1), momentum=0.9)
model(torch.ones(2) * rank).backward()
optimizer.step()
def state(): return repr((model.state_dict(), optimizer.state_dict(), step))
before = state()
"""


def test_a_load_that_fails_half_way_is_undone_on_every_rank(session):
    session.run(TRAINED + "if rank == 2: trouble = lambda: 1 / 0")
    with pytest.raises(nbdist.RankError, match=r"(?s)on rank 2, `model` cannot load.*Nothing was changed"):
        session.push_from(0, "step", "optimizer")
    session.run("assert state() == before and optimizer.param_groups[0]['params'][0] is model.weight")


def test_a_stop_between_the_ranks_commits_undoes_them(session, tmp_path):
    reached, go_on = tmp_path / "reached", tmp_path / "go on"
    session.run(TRAINED)
    session.run(f"reached, go_on = {str(reached)!r}, {str(go_on)!r}")
    session.run("def trouble():\n    open(reached, 'w')\n    while not os.path.exists(go_on): time.sleep(0.01)", 2)

    def stop():
        wait_until(reached.exists)
        session._jobs.latest.stop()
        wait_until(lambda: "asks to stop" in log_of(session).rpartition("%dist_push begins")[2])
        go_on.touch()

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        session.push_from(0, "step", "model")
    session.run("assert state() == before")


def test_a_death_between_the_ranks_commits_undoes_them(session):
    session.run(TRAINED + "if rank == 2: trouble = lambda: os._exit(1)")
    with pytest.raises(nbdist.RankDiedError):
        session.push_from(0, "step", "model")
    session.run("assert state() == before", ranks=[0, 1])


def test_diff_finds_what_differs_by_how_much_and_where_nan_is(session):
    session.run(
        "torch.manual_seed(0)\nmodel = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))\n"
        "if rank == 2: model[0].bias.data[1] += 0.5\nif rank == 1: model[1].weight.data[1, 0] = float('nan')"
    )
    comparison = session.diff("model")
    bias, weight = comparison.entries
    assert (comparison.equal, bias.path, weight.path) == (2, "0.bias", "1.weight")
    assert [variant.ranks for variant in bias.variants] == [(0, 1), (2,)]
    assert bias.variants[1].largest_difference == pytest.approx(0.5)
    assert (weight.variants[1].ranks, weight.variants[1].non_finite) == ((1,), "1 NaN, first at [1, 0]")
    assert len(session.diff("torch.ones(rank)").entries[0].variants) == 3
    with pytest.raises(nbdist.RankError, match="no_such_name"):
        session.diff("no_such_name")


def test_diff_labels_several_values_as_they_were_written(session):
    session.run("model = torch.nn.Linear(1, 1, bias=False)\nmodel.weight.data.fill_(rank)\nsteps = [rank, 0]")
    assert [entry.path for entry in session.diff("model, steps[0], steps[1]").entries] == ["model.weight", "steps[0]"]


@pytest.mark.parametrize(
    ("expression", "problem"),
    [
        ("some", "on rank 1, `some` is not defined"),
        ("(dist.barrier(), some)", "on rank 1, `some` is not defined"),
        ("table['key']", "on ranks 1-2, KeyError: 'key'"),
    ],
)
def test_a_diff_of_what_some_ranks_lack_is_refused_and_is_no_fault(session, expression, problem):
    session.run("table = {} if rank else {'key': 1}\nif rank != 1: some = 1")
    earlier = session.last_report
    with pytest.raises(nbdist.OptionError) as caught:
        session.diff(expression)
    assert problem in str(caught.value) and session.last_report is earlier
    assert session.diff("world_size").entries == ()


@pytest.mark.parametrize("before", ["0", "dist.barrier()"])
def test_a_diff_that_fails_while_its_peers_communicate_reports_that_error(session, before):
    with pytest.raises(nbdist.RankError, match="rank 1 raised ZeroDivisionError"):
        session.diff(f"{before}, 1 / (rank - 1), dist.barrier()")
    assert session.diff("world_size").entries == ()


def test_diff_looks_inside_objects_and_names_what_it_cannot_compare(session):
    session.run("""
import threading, types
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
schedule = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(model.parameters(), 0.1), 1)
trainer = types.SimpleNamespace(parts=(model, optimizer, schedule), lock=threading.Lock())""")
    same = session.diff("trainer")
    assert (same.entries, same.uncompared) == ((), ("lock (a lock)",))
    assert comparison_view(same).text.startswith("trainer is the same as far as it can be compared.")
    session.run("model.bias.data += 0.25", ranks=1)
    (entry,) = session.diff("trainer").entries
    assert (entry.path, entry.variants[1].largest_difference) == ("parts.0.bias", pytest.approx(0.25))


def test_diff_and_a_copy_between_ranks_cover_what_the_state_dict_leaves_out(session):
    session.run("""
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.1 * rank).train(rank != 1))
model[0].register_buffer("rotary", rotary := torch.full([2], float(rank)), persistent=False)
model[0].register_buffer("cache", torch.ones(1 + rank), persistent=False)
model[0].mask = torch.tensor([rank])""")
    paths = {entry.path for entry in session.diff("model").entries}
    assert paths == {"0.rotary", "0.cache", "0.mask", "1.p", "1.training"}
    session.push_from(0, "model")
    assert comparison_view(session.diff("model")).text.startswith("model is the same on every rank (4 values).")
    assert session.pull("rotary is model[0].rotary and len(model.state_dict())") == [2] * 3


def test_diff_compares_the_copies_of_each_shard(warm_pool):
    session = warm_pool(4)
    session.run("""
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
model = fully_shard(torch.nn.Linear(4, 4), mesh=mesh)
partly = torch.nn.Sequential(fully_shard(torch.nn.Linear(4, 4)), torch.nn.Linear(4, 4))""")
    assert "each shard is the same on the ranks that hold it (2 values)" in comparison_view(session.diff("model")).text
    assert comparison_view(session.diff("partly")).text.startswith("partly is partly sharded")
    session.run("model.weight.to_local().data += 0.5", ranks=3)
    (entry,) = session.diff("model").entries
    assert [variant.ranks for variant in entry.variants] == [(1,), (3,)] and not entry.sharded
    assert entry.variants[1].largest_difference == pytest.approx(0.5)
