"""What an abort of NCCL leaves behind is either right, or named."""

import os
import re
import signal

import pytest

from support import PATIENCE, faults, wait_until
from support.faults import PRELUDE, assert_works, failure_of
from support.pools import in_coordinator

BY_HAND = """
def by_hand(number):
    model.zero_grad()
    model(batch(number)).square().mean().backward()
    for parameter in model.parameters():
        parameter.data -= 0.1 * parameter.grad
"""
GRAPH = """
t, graph = ones(1), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    dist.all_reduce(t)
"""


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))", timeout=PATIENCE)
    return session


def follow_the_report(session, error):
    assert error.report.commands == ["%dist_recover"]
    return int(re.search(r"from rank (\d+)", session.recover())[1])


def test_an_optimizer_step_waits_for_its_gradients(pair):
    pair.run("weight = nn.Parameter(ones(2))\nweight.grad = ones(2)\noptimizer = torch.optim.SGD([weight], 0.5)")
    error = failure_of(pair, "if rank == 0:\n    dist.all_reduce(weight.grad)\n    optimizer.step()")
    assert error.report.kind == "missing" and "suspect" not in str(error)
    assert pair.run("weight.tolist()").results == {0: "[1.0, 1.0]", 1: "[1.0, 1.0]"}


@pytest.mark.parametrize("call", ["optimizer.step(closure)", "optimizer.step(closure=closure)"])
def test_a_step_whose_closure_computes_the_gradients_waits_too(pair, call):
    pair.run(faults.DDP_MODEL + "closure = lambda: model(batch(2)).sum().backward()")
    assert "suspect" not in str(failure_of(pair, f"if rank == 0: {call}"))
    pair.run(faults.TRAINS_AS_IF_UNDISTURBED, timeout=PATIENCE)


def test_an_optimizer_that_communicates_in_its_step_is_not_trusted(pair):
    pair.run("""
class Averaging(torch.optim.Optimizer):
    def step(self):
        dist.all_reduce(total := ones(1))
        layer.weight.data += total
layer = nn.Linear(1, 1).to(device)
optimizer = Averaging(layer.parameters(), {})""")
    assert "The weights of `layer` are suspect" in str(failure_of(pair, "if rank == 0: optimizer.step()"))


@pytest.mark.parametrize("other", ["dist.all_reduce(t, group=group); t.item()", "dist.barrier(group)"])
def test_a_step_stays_held_while_a_peer_waits_on_another_nccl_group(pair, other):
    pair.run(faults.DDP_MODEL + "dist.barrier(group := dist.new_group())")
    error = failure_of(pair, f"if rank: {other}\nelse: step(model, optimizer, 2)")
    assert error.report.kind == "deadlock" and "suspect" not in str(error)
    pair.run(faults.TRAINS_AS_IF_UNDISTURBED, timeout=PATIENCE)


@pytest.mark.parametrize(
    "read",
    [
        *("t.item()", "t.tolist()", "(2 * t).to('cpu', torch.float64)", "repr(t)"),
        *("torch.as_tensor(t, device='cpu')", "torch.equal(t, t)", "len(t.nonzero())"),
        "next(map(torch.Tensor.cpu, [t]))",
    ],
)
def test_a_value_that_was_read_behind_an_abort_is_never_assigned(pair, read):
    error = failure_of(pair, f"best = None\nif rank == 0:\n    dist.all_reduce(t)\n    best = {read}")
    assert "its result is invalid" in str(error) and "wrong values in `t`" in str(error)
    assert pair.pull("best") == [None, None]


def test_nor_is_one_that_is_read_after_the_abort_or_on_another_thread(pair):
    cell = """
import threading
seen = []
if rank == 0:
    dist.all_reduce(t)
    (reader := threading.Thread(target=lambda: seen.append(t.cpu()))).start()
    while not torch.cuda.current_stream().query(): time.sleep(0.01)
    reader.join()
    seen.append(t.tolist())"""
    assert failure_of(pair, cell).report.kind == "missing"
    assert pair.pull("seen") == [[], []]
    pair.run("assert not torch._C._dispatch_has_kernel_for_dispatch_key('aten::copy_', 'BackendSelect')")


TRY_ALL = """
def try_all(**reads):
    for name, read in reads.items():
        try:
            read()
            allowed.append(name)
        except BaseException as error:
            assert type(error).__name__ == "Released", repr(error)
allowed = []
"""


def test_no_read_that_begins_after_the_abort_gets_a_spoiled_value(pair):
    cell = """
out = torch.zeros(1)
if rank == 0:
    dist.all_reduce(t)
    doubled = 2 * t
    while not torch.cuda.current_stream().query(): time.sleep(0.01)
    for read in (
        lambda: out.__setitem__(0, doubled[0]), lambda: torch.as_tensor(doubled, device="cpu"), doubled.item,
        lambda: torch.equal(doubled, t), lambda: doubled[doubled > 0], lambda: doubled.numpy(force=True),
        lambda: doubled.clone().cpu(), lambda: t.cpu(), lambda: repr(doubled), lambda: doubled.untyped_storage().cpu(),
    ):
        try_all(read=read)
    allowed.append("the end")"""
    error = failure_of(pair, TRY_ALL + cell)
    assert "The GPU of rank 0 ran on past" in str(error) and "intact" not in str(error)
    assert pair.pull("allowed, out.item()") == [(["the end"], 0), ([], 0)]


def test_clean_up_code_cannot_save_what_was_updated_by_hand(pair, tmp_path):
    pair.push(path=str(tmp_path / "last.pt"))
    cell = """
w, other = ones(4), ones(4)
try:
    for _ in range(2 - rank):
        dist.all_reduce(g := ones(4))
        w -= g
        w[0].item()
        if rank == 0: torch.save(w, path)
finally:
    if rank == 0: try_all(save=lambda: torch.save({"w": [other, w]}, path), cpu=w.cpu, other=other.cpu)"""
    assert "intact" not in str(failure_of(pair, TRY_ALL + cell))
    assert pair.pull("allowed") == [["other"], []]
    pair.run("assert torch.load(path).tolist() == [-1] * 4")


@pytest.mark.parametrize(
    ("out", "copy"),
    [
        ("torch.zeros(2)", "out[0] = t[0]; time.sleep(0)"),
        ("torch.zeros(1, pin_memory=True)", "out.copy_(t + 1, non_blocking=True); torch.cuda.synchronize()"),
    ],
)
def test_nor_what_a_queued_copy_has_written_to_the_cpu(pair, tmp_path, out, copy):
    pair.push(path=str(tmp_path / "last.pt"))
    cell = f"""
out, other = {out}, {out}
try:
    if rank == 0:
        dist.all_reduce(t)
        {copy}
finally:
    if rank == 0:
        try_all(save=lambda: torch.save([out], path), item=out[0].item, clone=out.clone)
        try_all(other=lambda: torch.save(other, path))"""
    assert "wrong values into `out` on the CPU" in str(failure_of(pair, TRY_ALL + cell))
    assert pair.pull("allowed") == [["other"], []]


@pytest.mark.parametrize("checksums", [True, False])
def test_clean_up_code_saves_a_model_whose_steps_were_held(pair, tmp_path, checksums):
    pair.push(path=str(tmp_path / "last.pt"), checksums=checksums)
    cell = """
from unittest import mock
def train():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, track_running_stats=checksums)).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    try:
        for _ in range(3 - rank):
            loss = model(torch.randn(2, 4, device=device)).square().sum()
            loss.backward()
            for parameter in model.parameters(): dist.all_reduce(parameter.grad)
            optimizer.step()
            last.update(weight=model[0].weight.tolist())
    finally:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loss": checksums and loss}
        state["halves"] = [each.half().cpu() for each in model.parameters()]
        if rank == 0: torch.save(state, path)
last = {}
with mock.patch("nbdist._training.recovery.unchanged._SECONDS_FOR_THE_CHECKSUMS", 30 if checksums else 0):
    train()"""
    assert failure_of(pair, cell).report.kind == "missing"
    pair.run("assert torch.load(path)['model']['0.weight'].tolist() == last['weight']", ranks=0)


def test_ranks_in_a_cycle_that_cannot_be_proved_are_reported_as_waiting(pair):
    pair.run("on_cpu = dist.new_group(backend='gloo')")
    cell = "if rank: dist.barrier(on_cpu)\ndist.all_reduce(t)\ntorch.zeros(1).copy_(t)\ndist.barrier(on_cpu)"
    report = failure_of(pair, cell, timeout=3).report
    assert (report.kind, [each.state for each in report.ranks]) == ("timeout", ["waiting", "waiting"])


def test_a_rank_that_waits_in_its_event_loop_survives_the_abort(pair):
    cell = "import asyncio\nif rank == 0:\n    dist.all_reduce(t)\n    for _ in range(15): await asyncio.sleep(0.3)"
    assert failure_of(pair, cell).report.kind == "missing"
    assert_works(pair)


def test_a_rank_that_is_in_a_long_call_on_the_cpu_is_left_to_finish_it(pair):
    cell = "done = False\nif rank == 0:\n    dist.all_reduce(t)\n    time.sleep(6)\n    done = True"
    assert failure_of(pair, cell).report.kind == "missing"
    assert pair.pull("done") == [True, False]


def test_a_save_behind_an_abort_leaves_the_last_checkpoint_whole(pair, tmp_path):
    pair.push(path=str(tmp_path / "last.pt"))
    pair.run("torch.save(t, path)", ranks=0)
    assert failure_of(pair, "assert rank == 0\ndist.all_reduce(t)\ntorch.save(5 * t, path)").report.blame == [1]
    assert pair.run("torch.load(path).item()", ranks=0).results == {0: "2.0"}


def test_a_dropped_operation_cannot_be_waited_for_later(pair):
    error = failure_of(pair, "assert rank == 0\nwork = dist.all_reduce(t, async_op=True)")
    assert "was dropped" in str(error)
    assert "post it again" in str(failure_of(pair, "work.wait()", ranks=0))


def test_an_operation_that_every_rank_has_posted_completes_before_the_healing(pair):
    error = failure_of(pair, "t = ones(1)\ntorch.cuda._sleep(2_000_000_000)\ndist.all_reduce(t)\n1 / 0")
    assert error.report.pool == ["All variables are intact."]
    assert pair.run("t.item()").results == {0: "2.0", 1: "2.0"}


def test_gradients_from_an_aborted_reduction_never_reach_the_next_step(pair):
    pair.run(faults.DDP_MODEL)
    error = failure_of(pair, "if rank == 0: model(batch(2)).sum().backward()")
    assert "were cleared" in str(error) and "suspect" not in str(error)
    pair.run("assert all(parameter.grad is None for parameter in model.parameters())")


def test_a_hook_that_remembers_what_it_reduced_is_named(pair):
    pair.run(faults.DDP_MODEL + "from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power")
    pair.run("model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)\nstep(model, optimizer, 2)")
    assert "communication hook powerSGD_hook" in str(failure_of(pair, "if rank == 0: step(model, optimizer, 3)"))


@pytest.mark.parametrize("spoiled", [0, 1])
def test_weights_that_were_updated_by_hand_are_never_the_source(pair, spoiled):
    pair.run(faults.DDP_MODEL + BY_HAND + "before = weights(model)")
    error = failure_of(pair, f"if rank == {spoiled}: by_hand(2)")
    assert f"On rank {spoiled}: The weights of `model` are suspect" in str(error)
    assert "were updated from" in str(error) and "`twin` are suspect" not in str(error)
    assert follow_the_report(pair, failure_of(pair, "1 / 0")) == 1 - spoiled
    pair.run("assert torch.equal(weights(model), before)")


def test_a_spoiled_survivor_is_not_offered_to_a_new_rank(pair):
    pair.run(faults.DDP_MODEL + BY_HAND)
    error = failure_of(pair, "if rank:\n    time.sleep(1)\n    os._exit(1)\nby_hand(2)")
    assert "No rank has a replica of `model` that is known to be sound" in str(error)
    assert "no rank has a sound copy" in pair.recover()
    assert (pair.ranks_that_define("model"), pair.ranks_that_define("twin")) == ([0], [0, 1])


def test_a_step_that_had_to_be_let_through_makes_the_weights_suspect(pair):
    pair.run(faults.DDP_MODEL + "on_cpu, before = dist.new_group(backend='gloo'), weights(model)")
    error = failure_of(pair, "if rank == 0: step(model, optimizer, 2)\ndist.barrier(on_cpu)")
    assert error.report.kind == "missing" and "already queued" in str(error)
    assert follow_the_report(pair, error) == 1
    pair.run("assert torch.equal(weights(model), before)")


@pytest.mark.parametrize("gpu_ids", [None, [0]], ids=["as placed", "through sockets"])
def test_a_peer_that_dies_leaves_no_result_that_passes_for_valid(nccl_pool, gpu_ids):
    session = nccl_pool(2, gpu_ids=gpu_ids)
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))\nt.item()")
    cell = "if rank:\n    time.sleep(0.5)\n    os._exit(1)\nwork = dist.all_reduce(t, async_op=True)\nwork.wait()"
    error = failure_of(session, cell + "\nwork.is_completed()\ntime.sleep(1.5)\nwork.is_completed()")
    assert error.report.kind == "died" and "its result is invalid" in str(error)
    assert_works(session, lost=[1])


@pytest.mark.parametrize(
    "cell", ["stop(); reduce(); optimizer.step()", "reduce(); stop(); weight.data -= weight.grad.tolist()[0]"]
)
def test_a_stopped_rank_does_not_take_a_peers_abort_for_a_result(nccl_pool, cell):
    session = nccl_pool(2, frozen_timeout=1)
    session.run(PRELUDE + "weight = nn.Parameter(ones(1))\noptimizer = torch.optim.SGD([weight], 0.5)")
    session.run("weight.grad = ones(1)\ndist.all_reduce(ones(1))")
    session.run("def stop():\n    if rank: os.kill(os.getpid(), signal.SIGSTOP)")
    session.run("def reduce():\n    torch.cuda._sleep(500_000_000 * rank)\n    dist.all_reduce(weight.grad)")
    pid = session.status()[1].pid
    try:
        assert failure_of(session, cell).report.kind == "frozen"
        session.run("torch.cuda.synchronize()", ranks=0, timeout=PATIENCE)  # which returns after the abort
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_until(lambda: session.status()[1].state == "idle")
    assert session.run("weight.item()", timeout=PATIENCE).results == {0: "1.0", 1: "1.0"}


def test_a_device_side_assert_beside_a_collective_is_named_and_costs_no_rank(pair):
    pids = [row.pid for row in pair.status()]
    cell = "bad = torch.tensor([9 * rank], device=device)\ntorch.cuda._sleep(500_000_000)\n"
    error = failure_of(pair, cell + "dist.all_reduce(ones(2)[bad])")
    assert (error.report.kind, error.report.blame) == ("error", [1])
    assert "device-side assert" in str(error) and "%dist_restart 1" in str(error)
    assert [row.pid for row in pair.status()] == pids and pair.pull("kept") == [100, 101]
    pair.restart(1)
    assert_works(pair, lost=[1])


def test_a_graph_that_holds_a_collective_is_reset_by_a_later_hang(pair):
    pair.run(GRAPH + "plain = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(plain): t += 1")
    assert "capture them again" in str(failure_of(pair, "if rank == 0: dist.barrier()"))
    assert "capture it again" in str(failure_of(pair, "graph.replay()"))
    assert pair.run("plain.replay()\nt.item()").results == {0: "2.0", 1: "2.0"}
    assert pair.run(GRAPH + "graph.replay()\nt.item()", timeout=PATIENCE).results == {0: "2.0", 1: "2.0"}


def test_a_graph_is_reset_without_the_guard_too(nccl_pool):
    session = nccl_pool(2, guard=False)
    session.run(PRELUDE + "dist.all_reduce(ones(1))\ntorch.cuda.synchronize()" + GRAPH)
    assert "capture them again" in str(failure_of(session, "1 / 0"))
    assert_works(session)


@pytest.mark.parametrize(
    ("other", "kind"), [("pass", "missing"), ("dist.broadcast(t, 0)", "mismatch"), ("dist.all_reduce(t)", "ok")]
)
def test_a_replay_counts_as_the_operations_of_its_graph(pair, other, kind):
    pair.run(GRAPH)
    cell = f"if rank: {other}\nelse: graph.replay()\nt.item()"
    if kind == "ok":
        assert pair.run(cell, timeout=PATIENCE).results == {0: "2.0", 1: "2.0"}
    else:
        error = failure_of(pair, cell)
        assert error.report.kind == kind and "graph.replay()" in str(error)
    assert_works(pair)


def test_a_capture_that_fails_to_begin_leaves_the_guard_at_work(pair):
    assert "stream" in str(failure_of(pair, "torch.cuda.CUDAGraph().capture_begin()"))
    assert_works(pair)
    assert failure_of(pair, "if rank == 0: dist.all_reduce(t)").report.kind == "missing"


def test_an_error_in_the_middle_of_a_capture_ends_the_capture(pair):
    cell = "with torch.cuda.stream(torch.cuda.Stream()):\n    (graph := torch.cuda.CUDAGraph()).capture_begin()\n"
    error = failure_of(pair, cell + "    t += 1\n    1 / 0")
    assert error.report.pool == ["All variables are intact."]
    assert_works(pair)


def test_a_kernel_that_no_abort_ends_is_named_and_the_next_cell_heals(nccl_pool, monkeypatch, tmp_path):
    impatient = "from nbdist._coordinator import healing\nhealing._SECONDS_FOR_THE_GPUS = 0.5"
    monkeypatch.setenv("PYTHONPATH", in_coordinator(tmp_path, impatient))
    pair = nccl_pool(2, frozen_timeout=61)  # an option of its own gives it a pool of its own
    pair.run(PRELUDE + "dist.all_reduce(t := ones(1))", timeout=PATIENCE)
    cell = "if rank == 0:\n    with torch.cuda.stream(torch.cuda.Stream()): torch.cuda._sleep(8_000_000_000)\n"
    error = failure_of(pair, cell + "    dist.all_reduce(t)")
    assert "GPU of rank 0 is still running" in str(error) and "intact" not in str(error)
    pair.run("torch.cuda.synchronize()", timeout=PATIENCE)
    assert_works(pair)
