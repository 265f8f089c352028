"""What a communicator costs, and when NCCL refuses to make one."""

import os

import pynvml
import pytest
import torch
import torch.distributed as dist
from emulator.checks.ranks import connected, in_background, is_blocked, on_ranks, ones

MEGABYTE = 1 << 20
DUPLICATE = "Multiple Ranks are using the same GPU|Duplicate GPU detected"


def bytes_in_use():
    """By CUDA's count, NVML's and the allocator's."""
    free, total = torch.cuda.mem_get_info()
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(torch.cuda.current_device())
    return torch.tensor([total - free, pynvml.nvmlDeviceGetMemoryInfo(handle).used, torch.cuda.memory_reserved()])


@pytest.mark.parametrize("ending", ["destroy", "abort"])
@on_ranks(2, GPU_EMULATOR_COMMUNICATOR_MEGABYTES="100")
def test_a_communicator_holds_memory_outside_the_allocator(rank, ending):
    rank.init()
    ones(1)
    before = bytes_in_use()
    group = connected(dist.new_group())
    assert (bytes_in_use() - before).tolist() == [100 * MEGABYTE, 100 * MEGABYTE, 0]
    group.abort() if ending == "abort" else dist.destroy_process_group(group)
    assert bytes_in_use().equal(before)


@on_ranks(2)
def test_forty_communicators_fit_by_default(rank):
    rank.init()
    for _ in range(40):
        connected(dist.new_group())


@on_ranks(2, GPU_EMULATOR_MEGABYTES="200")
def test_a_communicator_that_does_not_fit_fails_and_leaves_its_peer_waiting(rank):
    rank.init()
    if rank.number == 0:
        ballast = torch.empty(100 * MEGABYTE, dtype=torch.uint8, device="cuda")
        with pytest.raises(dist.DistBackendError, match=r"(?s)unhandled cuda error.*out of memory"):
            dist.all_reduce(ballast[:1])
        rank.tell("failed")
    else:
        call = in_background(dist.all_reduce, ones(1))
        rank.wait_for("failed")
        assert is_blocked(call)


@on_ranks(2)
def test_two_ranks_on_one_device_are_refused(rank):
    rank.init(device=0)
    with pytest.raises(dist.DistBackendError, match=f"(?s)invalid usage.*({DUPLICATE})"):
        connected()
    os.environ.update(NCCL_HOSTID=f"host-{rank.number}", NCCL_MULTI_RANK_GPU_ENABLE="1")  # both are read only once
    with pytest.raises(dist.DistBackendError, match=DUPLICATE):
        connected(dist.new_group())


@on_ranks(4, NCCL_SOCKET_IFNAME="=lo", NCCL_NET="socket")
def test_ranks_with_their_own_host_ids_share_a_device(rank):
    rank.init(device=0, own_host=True)
    dist.all_reduce(tensor := ones(1))
    assert tensor.item() == 4


@on_ranks(2, NCCL_MULTI_RANK_GPU_ENABLE="1")
def test_ranks_share_a_device_when_that_is_enabled(rank):
    rank.init(device=0)
    dist.all_reduce(tensor := ones(1))
    assert tensor.item() == 2


@on_ranks(2, NCCL_NET="Missing")
def test_an_unknown_network_fails_each_communicator_that_names_it(rank):
    rank.init()
    with pytest.raises(dist.DistBackendError, match=r"(?s)invalid usage.*Failed to initialize any NET plugin"):
        connected()
    del os.environ["NCCL_NET"]
    connected(dist.new_group())


@pytest.mark.parametrize("interfaces", ["missing", "=l"])
@on_ranks(2)
def test_an_unknown_interface_fails_for_good_and_leaves_the_peer_waiting_for_an_id(rank, interfaces):
    os.environ["NCCL_SOCKET_IFNAME"] = interfaces
    rank.init()
    if rank.number == 1:
        assert is_blocked(in_background(connected))
        return
    for _ in range(2):
        with pytest.raises(dist.DistBackendError, match=r"(?s)invalid usage.*no socket interface found"):
            connected()
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
