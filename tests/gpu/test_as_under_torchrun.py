"""GPU code sees what it would see under torchrun, before and after a healing."""

import re
import subprocess
import sys

import pytest

from nbdist._protocol.requests import Code
from support import PATIENCE, faults
from support.faults import PRELUDE, assert_works, failure_of

FSDP_PEAK = """
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh("cuda", (2,))
model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(12))).to(device)
for part in (*model, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda._sleep(1_000_000_000)  # so that the host runs ahead
    model(torch.ones(4, 512, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    print("peak", torch.cuda.max_memory_allocated())
"""
SCRIPT = """
import os, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count())
if torch.cuda.device_count() == 1:
    os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0")
os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
torch.cuda.set_device(device)
dist.init_process_group("nccl")
{}
dist.destroy_process_group()
"""
LONE_BARRIER = "if rank == 0: dist.barrier()"


@pytest.fixture
def pair(nccl_pool):
    session = nccl_pool(2)
    session.run(PRELUDE)
    return session


def test_a_destroyed_group_gives_back_its_sockets(pair):
    faults.assert_destroyed_groups_are_freed(pair)


def test_the_backend_is_nccl_and_cpu_tensors_still_work(pair):
    cell = """
import torch.distributed.nn
for group in (None, sub):
    assert dist.get_backend(group) == "nccl"
    dist.all_reduce(on_cpu := torch.ones(1), group=group)
    assert on_cpu.item() == 2
x = ones(1, requires_grad=True)
sum(torch.distributed.nn.all_gather(x)).backward()
assert x.grad.item() == 2"""
    pair.run("sub = dist.new_group()" + cell, timeout=PATIENCE)
    failure_of(pair, "if rank == 0: os._exit(1)")
    pair.run(PRELUDE + "sub = dist.new_group()" + cell, timeout=PATIENCE)


def test_device_id_connects_at_once_and_allows_splits(nccl_pool):
    session = nccl_pool(4)
    session.restart()
    session.run(PRELUDE + "dist.init_process_group('nccl', device_id=device)\nt = ones(1) * rank")
    cell = """
assert dist.group.WORLD.bound_device_id == device
if rank == 0: dist.batch_isend_irecv([dist.P2POp(dist.irecv, t, 1)])[0].wait()
if rank == 1: dist.send(t, 0)
assert t.item() == max(rank, 1)
if rank != 1:
    dist.all_reduce(total := ones(1) * rank, group=part)
    assert total.item() == {0: 2, 2: 2, 3: 3}[rank] and dist.get_backend(part) == "nccl"
    assert dist.get_process_group_ranks(part) == ([3] if rank == 3 else [0, 2])
dist.all_reduce(total := ones(1), group=mesh.get_group(1))
assert total.item() == 2
dist.barrier()"""
    session.run("part = dist.split_group(split_ranks=[[0, 2], [3]])", timeout=PATIENCE)
    session.run("mesh = dist.device_mesh.init_device_mesh('cuda', (2, 2))" + cell, timeout=PATIENCE)
    assert failure_of(session, "if rank: dist.split_group(split_ranks=[[0, 1]])").report.blame == [0]
    session.run(cell, timeout=PATIENCE)


def test_barriers_pair_up_whatever_device_they_name(pair):
    pair.run("dist.barrier(device_ids=[7]) if rank else dist.barrier()", timeout=PATIENCE)
    pair.run("dist.barrier(dist.new_group(backend='nccl'), device_ids=[0])", timeout=PATIENCE)


def test_a_barrier_waits_for_the_gpu(pair):
    pair.run("torch.cuda._sleep(500_000_000)\ndist.barrier()\nassert torch.cuda.current_stream().query()")


def test_a_groups_options_outlive_a_healing_and_a_death(pair):
    pair.run("""
options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
options.config.max_ctas = 4
dist.all_reduce(ones(1), group=dist.new_group(backend="nccl", pg_options=options))""")
    check = """
(group,) = [group for group in dist.distributed_c10d._world.pg_names if group is not dist.group.WORLD]
options = group._get_backend(device).options
dist.all_reduce(t := torch.ones(1, device=device), group=group)
assert (options.is_high_priority_stream, options.config.max_ctas, t.item()) == (True, 4, 2)"""
    for fault in (LONE_BARRIER, "if rank: os._exit(1)"):
        failure_of(pair, fault)
        pair.run(check, timeout=PATIENCE)


def test_a_backend_that_is_a_plug_in_is_rebuilt_as_torch_builds_it(pair):
    pair.run("""
seen = []
def create(given, options):
    seen.append(options)
    return dist.ProcessGroupGloo(given.store, given.group_rank, given.group_size, given.timeout)
dist.Backend.register_backend("custom", create, extended_api=True, devices=["cpu"])
group = dist.new_group(backend="custom", pg_options="fast")""")
    failure_of(pair, LONE_BARRIER)
    pair.run("dist.all_reduce(t := torch.ones(1), group=group)\nassert t.item() == 2 and seen == ['fast'] * 2")


def test_healing_connects_only_the_groups_that_were_connected(pair):
    pair.run("used, unused = dist.new_group(), dist.new_group()\ndist.all_reduce(ones(1), group=used)")
    failure_of(pair, LONE_BARRIER)
    result = pair.run("[group._get_backend(device)._is_initialized() for group in (used, unused)]")
    assert result.results == {0: "[True, False]", 1: "[True, False]"}


def test_an_equal_mesh_works_after_the_first_was_destroyed(nccl):
    cell = """
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
mesh = dist.device_mesh.init_device_mesh("cuda", (2, world_size // 2))
whole = distribute_tensor(ones(4, 4), mesh, [Shard(0), Shard(1)]) * 2
assert whole.redistribute(mesh, [Replicate(), Shard(1)]).sum().full_tensor().item() == 32
dist.destroy_process_group()"""
    for _ in range(2):
        nccl.run(PRELUDE + cell, timeout=PATIENCE)


@pytest.mark.parametrize(
    "cell",
    [
        "dist.all_reduce(torch.ones(1).to('cuda:0'))",
        "DDP(nn.Linear(1, 1).to('cuda:0'))",
        "dist.init_process_group('nccl', device_id=torch.device('cuda:0'))",
    ],
)
def test_the_wrong_gpu_is_an_error_that_names_both(gpu_pool, cell):
    session = gpu_pool(2, [0, 1])
    session.run(PRELUDE)
    error = failure_of(session, cell)
    assert (error.report.kind, error.report.blame) == ("error", [1])
    assert "on cuda:0, but the GPU of rank 1 is cuda:1" in str(error)
    assert_works(session)


@pytest.mark.parametrize("wrap", ["DDP", "lambda model: DDP(model, device_ids=[device])"])
def test_a_copy_of_a_ddp_model_trains_on_the_receivers_gpu(pair, wrap):
    pair.run(faults.DDP_WITH_BUFFERS.replace("wrap = DDP", f"wrap = {wrap}"))
    pair.run("del model, optimizer", ranks=1)
    pair.push_from(0, "model", ranks=1)
    pair.run("assert model.device == device\nstep(model, optimizer, 2)\nstep(model, optimizer, 3)", timeout=PATIENCE)


def test_a_forked_child_can_save_while_its_rank_has_an_operation_pending(pair, tmp_path):
    pair.push(folder=tmp_path)
    cell = """
import multiprocessing
dist.all_reduce(ones(1))
saver = multiprocessing.get_context("fork").Process(target=torch.save, args=(torch.ones(1), folder / str(rank)))
saver.start(); saver.join()
saver.exitcode"""
    assert pair.run(cell, timeout=PATIENCE).results == {0: "0", 1: "0"}


def test_tensor_methods_stay_what_libraries_look_for(pair):
    cell = """
torch.cuda._sleep(500_000_000)
dist.all_reduce(t := ones(1))
assert torch.Tensor.item is torch._C.TensorBase.item
assert nn.LazyLinear(2).to(device).cpu().weight.is_cpu
compiled = torch.compile(lambda x: x.to(torch.float64).cpu().to(device) + 1, backend="aot_eager", fullgraph=True)
compiled(t).item()"""
    assert pair.run(cell, timeout=PATIENCE).results == {0: "3.0", 1: "3.0"}


def test_an_fsdp_step_peaks_as_high_as_under_torchrun(pair, tmp_path):
    (script := tmp_path / "peak.py").write_text(SCRIPT.replace("{}", FSDP_PEAK))
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", script]
    stock = subprocess.run(launch, capture_output=True, text=True, timeout=PATIENCE, check=True).stdout
    pair.restart()
    job = pair.begin(Code(FSDP_PEAK, ""), timeout=PATIENCE, background=True)
    while not job.done:  # a look at a rank must not keep its tensors alive
        pair.stacks()
    ours = pair.wait().stdout[0]
    stock_peak, our_peak = (int(re.search(r"peak (\d+)", text)[1]) for text in (stock, ours))
    print(f"peak: {our_peak} bytes, and {stock_peak} under torchrun")
    assert our_peak == pytest.approx(stock_peak, rel=0.02)


def test_the_timeline_shows_when_the_gpu_waited(pair):
    pair.run("dist.all_reduce(t := ones(1))")
    pair.run("if rank: time.sleep(1)\nfor _ in range(3): dist.all_reduce(t)")
    waits = [[(span.wait_began, span.ended) for span in line.spans] for line in pair.timeline()]
    (began, ended), (next_began, _), _ = waits[0]
    assert began < waits[1][0][0] < ended + 0.05 and ended <= next_began + 0.001


def test_the_timeline_shows_a_wait_for_ddps_gradients(pair):
    pair.run(faults.DDP_MODEL)
    pair.run("if rank: time.sleep(1)\nstep(model, optimizer, 2)")
    waiting, late = (line.spans[0] for line in pair.timeline())
    assert waiting.wait_began < late.posted < waiting.ended + 0.05
