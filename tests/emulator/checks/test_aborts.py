"""What an abort does to the rank that calls it, and to its peers on the same host."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from emulator.checks.ranks import backend_of, connected, in_background, is_blocked, on_ranks, ones, wait_until


@on_ranks(2)
def test_an_aborted_operation_ends_with_wrong_values(rank):
    rank.init()
    connected()
    if rank.number == 0:
        dist.all_reduce(tensor := ones(4))
        values = in_background(tensor.tolist)
        assert is_blocked(values)
        backend_of().abort()
        assert values.result() != [2] * 4


@on_ranks(2)
def test_an_abort_ends_a_call_that_is_connecting(rank):
    rank.init(eager=True)
    if rank.number == 0:
        call = in_background(dist.all_reduce, ones(1))
        assert is_blocked(call, 1)
        backend_of().abort()
        with pytest.raises(dist.DistBackendError, match="internal error"):
            call.result()


@on_ranks(2)
def test_an_abort_does_not_end_creation(rank):
    rank.init()
    if rank.number == 0:
        call = in_background(dist.all_reduce, ones(1))
        assert is_blocked(call)
        in_background(backend_of().abort)
        assert is_blocked(call)


@on_ranks(3)
def test_an_abort_lets_the_next_rank_complete_with_wrong_values(rank):
    rank.init()
    connected()
    if rank.number == 2:
        return
    work = dist.all_reduce(tensor := ones(6), async_op=True)
    assert is_blocked(in_background(torch.cuda.synchronize))
    rank.tell(f"blocked-{rank.number}")
    if rank.number == 0:
        rank.wait_for("blocked-1")
        backend_of().abort()
    else:
        assert work.get_future_result().wait() == 0  # WorkResult.SUCCESS
        assert tensor.tolist() != [3] * 6


@on_ranks(2)
def test_a_rank_that_calls_after_the_abort_completes_with_wrong_values(rank):
    rank.init()
    connected()
    rank.meet()
    if rank.number == 0:
        dist.all_reduce(ones(4))
        backend_of().abort()
        rank.tell("aborted")
    else:
        rank.wait_for("aborted")
        dist.all_reduce(tensor := ones(4))
        assert tensor.tolist() != [2] * 4


@on_ranks(2)
def test_an_abort_with_nothing_pending_releases_nobody(rank):
    rank.init()
    connected()
    rank.meet()
    if rank.number == 0:
        backend_of().abort()
        rank.tell("aborted")
    else:
        rank.wait_for("aborted")
        assert is_blocked(in_background(connected))


@on_ranks(2)
def test_an_abort_waits_for_the_kernels_of_other_communicators(rank):
    rank.init()
    idle, stuck = connected(dist.new_group()), connected(dist.new_group())
    if rank.number == 0:
        dist.all_reduce(ones(1), group=stuck)
        abort = in_background(idle.abort)
        assert is_blocked(abort)
        rank.tell("blocked")
        abort.result()
    else:
        rank.wait_for("blocked")
        dist.all_reduce(ones(1), group=stuck)


@on_ranks(2)
def test_an_abort_waits_for_a_graph(rank):
    rank.init()
    connected()
    backend_of()._wait_for_pending_works()  # the watchdog's queries would spoil the capture
    graph, tensor = torch.cuda.CUDAGraph(), ones(1)
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor.mul_(3))
    graph.replay()
    assert tensor.item() == 6
    abort = in_background(backend_of().abort)
    assert is_blocked(abort)
    graph.reset()
    abort.result()


def resources():
    """Threads, open files, mappings of shared memory, and device memory."""
    mappings = Path("/proc/self/maps").read_text().count("/nccl-")
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), mappings, torch.cuda.mem_get_info()


@on_ranks(2)
def test_many_aborts_leak_nothing(rank):
    def rebuild(times):
        for _ in range(times):
            group = connected(dist.new_group())
            rank.meet()
            if rank.number == 0:
                dist.all_reduce(ones(1), group=group, async_op=True)
            dist.distributed_c10d._abort_process_group(group)

    rank.init()
    rebuild(40)  # torch takes each group's stream from a pool of 32, and each stream is a thread
    threads, *before = resources()
    rebuild(160)
    assert list(resources()[1:]) == before
    wait_until(lambda: resources()[0] <= threads)
    assert not list(Path(os.environ["GPU_EMULATOR_DIRECTORY"]).glob("nccl-*"))
