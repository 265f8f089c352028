"""Stalls that only NCCL has, and healthy cells that look like them."""

import os

import pytest

from support import PATIENCE, faults, wait_until
from support.faults import PRELUDE, assert_works, failure_of

GROUPS = """
a, b, on_cpu = dist.new_group(), dist.new_group(), dist.new_group(backend="gloo")
for group in (None, a, b):
    dist.all_reduce(ones(1), group=group)
t, side, large = ones(1), torch.cuda.Stream(), 1 << 24
"""
NEEDS_EMULATOR = pytest.mark.skipif("GPU_EMULATOR_DEVICES" not in os.environ, reason="only the emulator does this")


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE + GROUPS, timeout=PATIENCE)
    return session


def verdict_of(session, cell):
    error = failure_of(session, cell)
    assert_works(session)
    return error.report.kind, error.report.blame


def test_a_hang_before_the_communicator_exists(pair):
    pair.run("fresh = dist.new_group()\nassert not fresh._get_backend(device)._is_initialized()")
    error = failure_of(pair, "if rank == 0: dist.all_reduce(t, group=fresh)\nt.item()")
    assert (error.report.kind, error.report.blame) == ("missing", [1]) and "all_reduce #1" in str(error)
    pair.run("dist.all_reduce(t, group=fresh)\nassert t.item() == 2")


@pytest.mark.parametrize(
    "wait",
    [
        "torch.cuda.synchronize()",
        "torch.accelerator.synchronize()",
        "work.wait(); t.item()",
        "with torch.cuda.stream(side): work.wait(); t.cpu()",
        "dist.all_reduce(t)",
    ],
)
def test_a_wait_behind_a_lone_asynchronous_operation(pair, wait):
    cell = f"if rank == 0:\n    work = dist.all_reduce(t, async_op=True)\n    {wait}"
    assert verdict_of(pair, cell) == ("missing", [1])


@pytest.mark.parametrize(
    "wait",
    [
        "pickle.dumps(t)",
        "t.untyped_storage().cpu()",
        "torch.load(io.BytesIO(saved), map_location=device)",
        "pickle.loads(pickled)",
        "torch.zeros(t[0].long())",
        "with torch.inference_mode(): torch.arange((t + 1)[0])",
    ],
)
def test_a_wait_in_which_torch_would_hold_the_gil(pair, wait):
    pair.run(
        "import io, pickle\ntorch.save(t, file := io.BytesIO())\nsaved, pickled = file.getvalue(), pickle.dumps(t)"
    )
    assert verdict_of(pair, f"if rank == 0:\n    dist.all_reduce(t)\n    {wait}") == ("missing", [1])


@pytest.mark.parametrize(
    ("other", "kind"), [("pass", "missing"), ("dist.broadcast(t, 0)", "mismatch"), ("1 / 0", "error")]
)
def test_a_fault_on_a_side_stream(pair, other, kind):
    cell = (
        f"if rank:\n    {other}\nelse:\n    with torch.cuda.stream(side):\n        dist.all_reduce(t)\n        t.item()"
    )
    assert verdict_of(pair, cell)[0] == kind


def test_a_cycle_through_side_streams(pair):
    cell = """
first, second = (a, b) if rank else (b, a)
dist.all_reduce(t, group=first)
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    dist.all_reduce(t, group=second)"""
    assert verdict_of(pair, cell) == ("deadlock", [0, 1])


@pytest.mark.parametrize("wait", ["t.item()", "print(t)", "t.nonzero()", "for _ in range(100_000): t += 1"])
def test_a_cycle_in_which_the_hosts_never_reach_their_second_call(pair, wait):
    cell = f"for group in (a, b) if rank else (b, a):\n    dist.all_reduce(t, group=group)\n    {wait}"
    assert verdict_of(pair, cell) == ("deadlock", [0, 1])


@pytest.mark.parametrize(
    "wait",
    [
        "t.item()",
        "t.tolist()",
        "bool(t)",
        "t.to('cpu')",
        "torch.ones(9).to(device)",
        "print(t)",
        "side.wait_stream(torch.cuda.current_stream())\nwith torch.cuda.stream(side): t.cpu()",
        "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(lambda: t.cpu()).result()",
        "torch.cuda.synchronize()",
        "torch.cuda.current_stream().synchronize()",
        "torch.cuda.current_stream().record_event().synchronize()",
    ],
)
def test_a_cycle_through_a_wait_for_the_gpu_and_a_gloo_group(pair, wait):
    cell = f"if rank: dist.barrier(on_cpu)\ndist.all_reduce(t)\n{wait}\nif not rank: dist.barrier(on_cpu)"
    assert verdict_of(pair, cell) == ("deadlock", [0, 1])


@pytest.mark.parametrize("last", ["dist.barrier()", "dist.all_gather_object([0, 0], 0)"])
def test_a_loop_that_blocks_in_a_native_call_while_its_peer_has_moved_on(pair, last):
    cell = f"for _ in range(2 if rank else 5):\n    dist.all_reduce(torch.tensor([1.0], device=device))\n{last}"
    assert verdict_of(pair, cell)[0] == "mismatch"


def test_tensors_on_different_kinds_of_device(pair):
    error = failure_of(pair, "dist.all_reduce(torch.ones(1) if rank else t)")
    assert error.report.kind == "mismatch" and "same kind of device" in str(error)


@pytest.mark.parametrize("connected", [False, True])
def test_messages_in_an_order_that_nccl_cannot_run(pair, connected):
    for source in (0, 1) if connected else ():
        pair.run(f"dist.send(t, 1 - rank, a) if rank == {source} else dist.recv(t, {source}, a)")
    cell = "works = [dist.isend(ones(large), 1 - rank, a), dist.irecv(ones(large), 1 - rank, a)]\n"
    error = failure_of(pair, cell + "for work in works: work.wait()")
    assert error.report.kind == "deadlock" and "batch_isend_irecv" in str(error)
    assert_works(pair)


def test_a_message_in_a_batch_never_meets_one_outside(pair):
    cell = "dist.send(t, 0, a) if rank else dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, 1, a)])[0].wait()"
    assert "Batch both sides" in str(failure_of(pair, cell))


def test_a_first_batch_that_leaves_members_out(nccl_pool):
    session = nccl_pool(4)
    session.run(PRELUDE + "t, fresh = ones(1) * rank, dist.new_group()")
    batch = "[dist.P2POp(dist.isend if rank else dist.irecv, t, 1 - rank, fresh)]"
    cell = f"if rank < 2: dist.batch_isend_irecv({batch})[0].wait()"
    error = failure_of(session, cell)
    assert (error.report.kind, error.report.blame) == ("missing", [2, 3]) and "dist.barrier()" in str(error)
    assert session.run(f"dist.barrier(fresh)\n{cell}\nt.item()", timeout=PATIENCE).results[0] == "1.0"


@pytest.mark.parametrize("skipper", [0, 3])
def test_one_rank_of_a_two_by_two_mesh_skips_a_step(nccl_pool, skipper):
    session = nccl_pool(4)
    session.run(PRELUDE + faults.FSDP_MODEL.replace("(world_size,)", "(2, 2), mesh_dim_names=('copy', 'shard')"))
    assert verdict_of(session, f"if rank != {skipper}: step(model, optimizer, 2)") == ("missing", [skipper])
    session.run(faults.TRAINS_AS_IF_UNDISTURBED, timeout=PATIENCE)


def test_the_stop_button_reaches_a_rank_that_is_blocked_in_item(pair):
    pair.submit("if rank: time.sleep(600)\ndist.all_reduce(t)\nt.item()")
    wait_until(lambda: pair.status()[0].state == "waiting")
    pair.interrupt()
    assert pair.last_report.kind == "interrupted" and "its result is invalid" in " ".join(pair.last_report.pool)
    assert_works(pair)


def test_an_error_ends_the_cell_without_the_guard(nccl_pool):
    session = nccl_pool(2, guard=False)
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))")
    error = failure_of(session, "assert rank == 0\ndist.all_reduce(t)\nt.item()")
    assert (error.report.kind, error.report.blame) == ("error", [1]) and "may be invalid" in str(error)
    assert_works(session)


@NEEDS_EMULATOR
@pytest.mark.parametrize("wait", ["t.item()", "torch.cuda.synchronize()", "t.nonzero()"])
def test_a_query_that_blocks_holds_up_neither_the_verdict_nor_the_abort(nccl_pool, wait):
    session = nccl_pool(2, env={"GPU_EMULATOR_BLOCKING_QUERIES": "1"})
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))")
    assert verdict_of(session, f"if rank == 0:\n    dist.all_reduce(t)\n    {wait}") == ("missing", [1])


def test_a_connection_that_breaks_while_every_rank_lives(nccl_pool):
    session = nccl_pool(2, gpu_ids=[0])
    session.run(PRELUDE + "dist.all_reduce(t := ones(1))\nt.item()")
    cell = "if rank: dist.group.WORLD._get_backend(device).abort(); time.sleep(5)\nelse: dist.all_reduce(t); t.item()"
    error = failure_of(session, cell)
    assert error.report.kind == "error" and "NCCL lost its connection" in str(error)
    assert_works(session)


def test_a_wait_with_a_time_out_raises_and_strands_nobody(pair):
    cell = "import datetime\nif rank == 0: dist.all_reduce(t, async_op=True).wait(datetime.timedelta(seconds=0.1))"
    assert "timed out" in str(failure_of(pair, cell))
    assert_works(pair)


def test_a_cell_whose_operation_is_still_on_the_gpu_has_not_ended(pair, tmp_path):
    pair.push(gate=str(tmp_path / "gate"))
    pair.submit("while rank and not os.path.exists(gate): time.sleep(0.01)\ndist.all_reduce(t)\nprint('returned')")
    wait_until(lambda: [row.state for row in pair.status()] == ["waiting", "running"])
    (tmp_path / "gate").touch()
    assert pair.wait().stdout == {0: "returned\n", 1: "returned\n"}
    assert pair.run("t.item()").results == {0: "2.0", 1: "2.0"}


HEALTHY = {
    "the sides of a group in opposite order": """
if rank: dist.all_reduce(torch.ones(1))
dist.all_reduce(t)
if not rank: time.sleep(2); dist.all_reduce(torch.ones(1))""",
    "an optimizer step between them": """
weight = nn.Parameter(ones(1)); weight.grad = t
if rank: dist.barrier(on_cpu)
dist.all_reduce(t)
torch.optim.SGD([weight], 0.5).step()
if not rank: dist.barrier(on_cpu)
assert weight.item() == 0""",
    "a save between them": """
if rank: dist.barrier(on_cpu)
dist.all_reduce(t)
torch.save({"step": 1}, __import__("io").BytesIO())
if not rank: dist.barrier(on_cpu)""",
    "groups in opposite order on independent streams": """
other = ones(1); torch.cuda.synchronize()
dist.all_reduce(t if rank else other, group=a if rank else b)
time.sleep(2.5)
with torch.cuda.stream(side):
    dist.all_reduce(other if rank else t, group=b if rank else a)
torch.cuda.synchronize()""",
    **{
        f"a long read of another stream, {entering}": f"""
other = ones(1); torch.cuda.synchronize()
if rank: dist.barrier(on_cpu)
dist.all_reduce(t)
with {entering}:
    if not rank: torch.cuda._sleep(5_000_000_000); other.cpu()
if not rank: dist.barrier(on_cpu)"""
        for entering in ("torch.cuda.stream(side)", "side")
    },
    "many conversions on the CPU between them": """
if rank: dist.barrier(on_cpu)
dist.all_reduce(t)
values, end = torch.ones(9999), time.time() + 3
while not rank and time.time() < end: values.to(torch.float64)
if not rank: dist.barrier(on_cpu)""",
    "small sends first on both sides, behind a busy GPU": """
for source in (0, 1):
    dist.send(t, 1 - rank) if rank == source else dist.recv(t, source)
torch.cuda._sleep(3_000_000_000)
dist.send(t, 1 - rank); dist.recv(t, 1 - rank)
t += 1""",
    "a thread on the gloo side": """
import threading
def gather():
    for number in range(30):
        dist.all_gather_object([0, 0], number); dist.all_reduce(torch.ones(3)); dist.barrier()
(thread := threading.Thread(target=gather)).start()
for _ in range(100):
    time.sleep(0.002 * rank); dist.all_reduce(t := ones(1))
thread.join()""",
    "a checkpoint in the background": """
import tempfile, torch.distributed.checkpoint as dcp
folder = [tempfile.mkdtemp() if rank == 0 else None]; dist.broadcast_object_list(folder)
saving = dcp.async_save({"t": ones(1000)}, checkpoint_id=folder[0])
for _ in range(100):
    time.sleep(0.002 * rank); dist.all_reduce(t := ones(1))
saving.result(); dist.barrier()
if rank == 0: __import__("shutil").rmtree(folder[0])""",
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_cell_is_left_alone(pair, name):
    result = pair.run(HEALTHY[name] + "\nt.item()", timeout=PATIENCE)
    assert result.results == {0: "2.0", 1: "2.0"} and not result.report.pool
