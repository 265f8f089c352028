"""Who waits for whom, on the host and on the device."""

import pytest
import torch
import torch.distributed as dist
from emulator.checks.ranks import backend_of, connected, in_background, is_blocked, on_ranks, ones

LARGE = 4 << 20  # elements, which fill NCCL's buffers too


def message(rank, tensor):
    """Passes the tensor from rank 0 to rank 1, on the default group's own communicator."""
    operation = dist.P2POp(dist.irecv if rank.number else dist.isend, tensor, 1 - rank.number)
    dist.batch_isend_irecv([operation])[0].wait()


def first_waits_for_second(rank, call):
    if rank.number == 0:
        pending = in_background(call)
        assert is_blocked(pending)
        rank.tell("blocked")
        pending.result()
    else:
        rank.wait_for("blocked")
        call()


@on_ranks(2)
def test_creation_blocks_the_host(rank):
    first_waits_for_second(rank, lambda: rank.init(eager=True))


@on_ranks(2)
def test_the_first_collective_blocks_the_host(rank):
    rank.init(eager=True)
    first_waits_for_second(rank, lambda: dist.all_reduce(ones(1), async_op=True))


@on_ranks(3)
def test_the_first_message_blocks_the_host_but_may_leave_ranks_out(rank):
    rank.init(eager=True)
    connected()
    if rank.number < 2:
        first_waits_for_second(rank, lambda: message(rank, ones(1)))


@on_ranks(2)
def test_a_later_collective_blocks_only_its_stream(rank):
    rank.init()
    connected()
    tensor = ones(1)
    if rank.number == 0:
        dist.all_reduce(tensor)
        assert is_blocked(in_background(tensor.item))
        rank.tell("blocked")
    else:
        rank.wait_for("blocked")
        dist.all_reduce(tensor)
    assert tensor.item() == 2


@on_ranks(2)
def test_only_a_small_send_completes_unreceived(rank):
    rank.init()
    message(rank, ones(1))
    if rank.number == 0:
        message(rank, ones(100))
        torch.cuda.synchronize()
        message(rank, ones(LARGE))
        assert is_blocked(in_background(torch.cuda.synchronize))


@on_ranks(3)
def test_a_broadcast_does_not_pass_an_absent_rank(rank):
    rank.init()
    connected()
    if rank.number != 1:
        dist.broadcast(ones(1), 0)
        done = in_background(torch.cuda.synchronize)
        assert is_blocked(done) if rank.number == 2 else done.result() is None


@on_ranks(2)
def test_nothing_notices_a_mismatch_on_one_host(rank):
    rank.init()
    connected()
    dist.all_reduce(tensor := ones(4).to(torch.int32 if rank.number else torch.float32))
    assert tensor.tolist() != [2] * 4
    dist.all_reduce(tensor := ones(LARGE if rank.number else 4))
    if rank.number:
        assert is_blocked(in_background(torch.cuda.synchronize))
    assert backend_of().get_error().name == "SUCCESS"


@pytest.mark.parametrize("own_host", [False, True])
@on_ranks(2)
def test_destroying_waits_for_pending_operations(rank, own_host):
    rank.init(own_host=own_host)
    connected()
    if rank.number == 0:
        dist.all_reduce(ones(1))
        destroyed = in_background(dist.destroy_process_group)
        assert is_blocked(destroyed)
        rank.tell("blocked")
        destroyed.result()
    else:
        rank.wait_for("blocked")
        dist.all_reduce(tensor := ones(1))
        assert tensor.item() == 2
