"""NCCL with one rank, and two ranks that share a GPU over gloo."""

import pytest

from support import faults
from support.faults import PRELUDE, assert_works, failure_of


@pytest.fixture
def alone(gpu_pool):
    session = gpu_pool(1, [0])
    session.run(PRELUDE)
    return session


@pytest.fixture
def sharing(gpu_pool):
    session = gpu_pool(2, [0])
    session.run(PRELUDE)
    return session


def test_nccl_serves_cuda_tensors_and_gloo_the_others(alone):
    assert "nccl" in alone.description
    result = alone.run("dist.all_reduce(ones(1))\ndist.all_reduce(torch.ones(1))\nstr(device), gpu_id")
    assert result.results == {0: "('cuda:0', 0)"}


@pytest.mark.parametrize("model", [faults.DDP_MODEL, faults.FSDP_MODEL], ids=["DDP", "FSDP"])
def test_models_train_on_after_nccl_is_aborted_and_rebuilt(alone, model):
    alone.run(model)
    assert "rebuilt" in str(failure_of(alone, "dist.all_reduce(ones(1))\ndist.broadcast(ones(1), group_src=5)"))
    alone.run(faults.TRAINS_AS_IF_UNDISTURBED)


def test_a_collective_can_be_captured_in_a_cuda_graph(alone):
    cell = """
t, graph = ones(1), torch.cuda.CUDAGraph()
dist.all_reduce(t)
with torch.cuda.graph(graph):
    t *= 2
    dist.all_reduce(t)
    time.sleep(1)  # so that the rank is observed during the capture
graph.replay()
t.item()"""
    assert alone.run(cell).results == {0: "2.0"}


def test_running_out_of_memory_frees_the_failing_frames(alone):
    alone.run("def fill():\n    held = ones(1 << 26)\n    ones(1 << 40)\nbefore = torch.cuda.memory_allocated()")
    assert "out of memory" in str(failure_of(alone, "fill()"))
    alone.run("assert torch.cuda.memory_allocated() <= before")


def test_a_device_side_assert_says_that_the_gpu_state_is_lost(alone):
    assert "%dist_restart 0" in str(failure_of(alone, "ones(2)[torch.tensor([9], device=device)].item()"))
    alone.restart(0)
    assert_works(alone, lost=[0])


def test_status_shows_the_gpu(alone):
    alone.run("t = ones(1)")
    assert alone.status()[0].gpu.memory_total > 0


def test_a_pool_starts_after_the_notebook_has_used_cuda_and_tensors_keep_their_device_type(gpus, new_notebook):
    new_notebook.run("import torch\non_gpu, on_cpu = torch.ones(2, dtype=torch.bfloat16).cuda(), torch.ones(2)")
    new_notebook.run("%load_ext nbdist\n%dist_init\n%dist_push on_gpu on_cpu")
    new_notebook.run("%%distributed\nassert on_gpu.device == device and on_cpu.is_cpu\ndist.all_reduce(on_gpu)")
    new_notebook.run(f"%dist_pull on_gpu -r 0\nassert on_gpu.is_cpu and on_gpu.tolist() == [{gpus}] * 2")


def test_messages_between_ranks_that_share_a_gpu_go_through_the_cpu(sharing):
    assert "gloo" in sharing.description
    result = sharing.run(
        "t = ones(2) * (7 - rank)\ndist.recv(t, 0) if rank else dist.send(t, 1)\nt.tolist(), t.is_cuda"
    )
    assert result.results[1] == "([7.0, 7.0], True)"


@faults.every_fault
def test_fault_on_a_shared_gpu(sharing, fault):
    faults.check_fault(sharing, fault)
