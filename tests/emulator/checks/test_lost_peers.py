"""What a rank sees when a peer dies or aborts."""

import time

import pytest
import torch
import torch.distributed as dist
from emulator.checks.ranks import backend_of, connected, in_background, is_blocked, on_ranks, ones, wait_until

COMM_ERROR = 2  # of WorkResult
NO_WATCHDOG_SLEEP = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0"}


def lose_last_rank(rank, how="death"):
    """Gives true on the ranks that remain, once it is gone."""
    rank.meet()
    if rank.number < rank.size - 1:
        rank.wait_for(how)
        return True
    if how == "death":
        rank.die()
    backend_of().abort()
    rank.tell(how)
    return False


@pytest.mark.parametrize("how", ["death", "abort"])
@on_ranks(2, **NO_WATCHDOG_SLEEP)
def test_across_the_network_an_operation_fails_but_its_kernel_waits(rank, how):
    rank.init(own_host=True)
    connected()
    work = dist.all_reduce(ones(4), async_op=True) if rank.number == 0 else None
    if not lose_last_rank(rank, how):
        return
    wait_until(work.is_completed)
    assert work.get_future_result().wait() == COMM_ERROR
    kernel = in_background(torch.cuda.synchronize)
    assert is_blocked(kernel)
    with pytest.raises(dist.DistBackendError, match=r"(?s)remote process exited.*Connection closed by remote peer"):
        dist.all_reduce(ones(4))
    backend_of().abort()
    kernel.result()


@on_ranks(2, **NO_WATCHDOG_SLEEP)
def test_after_a_network_error_destroying_fails(rank):
    rank.init(own_host=True)
    connected()
    if lose_last_rank(rank):
        wait_until(dist.all_reduce(ones(4), async_op=True).is_completed)
        with pytest.raises(dist.DistBackendError, match="remote process exited"):
            dist.destroy_process_group()


@on_ranks(2, **NO_WATCHDOG_SLEEP)
def test_across_the_network_an_aborted_kernel_sends_nothing(rank):
    rank.init(own_host=True)
    connected()
    if rank.number == 1:
        dist.all_reduce(ones(4))
    if lose_last_rank(rank, "abort"):
        assert dist.all_reduce(ones(4), async_op=True).get_future_result().wait() == COMM_ERROR
        assert is_blocked(in_background(torch.cuda.synchronize))


@on_ranks(4, **NO_WATCHDOG_SLEEP)
def test_only_neighbours_in_the_ring_notice(rank):
    rank.init(own_host=True)
    connected()
    if not lose_last_rank(rank):
        return
    assert backend_of().get_error().name == "SUCCESS"  # nor does a rank with nothing pending
    work = dist.all_reduce(ones(8), async_op=True)
    if rank.number == 1:
        rank.wait_for("noticed-0")
        rank.wait_for("noticed-2")
        assert is_blocked(in_background(wait_until, work.is_completed))
    else:
        wait_until(work.is_completed)
        rank.tell(f"noticed-{rank.number}")


@on_ranks(2)
def test_on_one_host_a_death_goes_unnoticed(rank):
    rank.init()
    connected()
    if lose_last_rank(rank):
        work = dist.all_reduce(ones(4), async_op=True)
        assert is_blocked(in_background(wait_until, work.is_completed))


@pytest.mark.parametrize(("own_host", "how"), [(False, "death"), (True, "abort")])
@on_ranks(2, NCCL_SOCKET_RETRY_CNT="3", NCCL_SOCKET_RETRY_SLEEP_MSEC="50")
def test_connecting_to_a_lost_peer_fails_after_the_retries(rank, own_host, how):
    rank.init(own_host=own_host, eager=True)
    if lose_last_rank(rank, how):
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match=r"(?s)remote process exited.*Connection refused"):
            dist.all_reduce(ones(1))
        assert time.monotonic() - start >= 0.05 + 0.1 + 0.15


@on_ranks(2, NCCL_SOCKET_RETRY_CNT="0")
def test_a_call_that_was_already_connecting_goes_on_waiting(rank):
    rank.init(own_host=True, eager=True)
    if rank.number == 0:
        call = in_background(dist.all_reduce, ones(1))
        assert is_blocked(call, 1)
    if lose_last_rank(rank):
        assert is_blocked(call)


@on_ranks(2)
def test_a_split_notices_a_lost_neighbour(rank):
    rank.init(eager=True)
    if lose_last_rank(rank):
        with pytest.raises(dist.DistBackendError, match="Connection closed by remote peer"):
            dist.split_group(split_ranks=[[0, 1]])


def send_during_the_watchdogs_sleep(rank):
    """On rank 0, gives the future seconds from a failing operation to the return of a send to a healthy peer."""

    def send():
        dist.isend(ones(1), 1)  # this has a communicator of its own, but needs the watchdog's lock
        return time.monotonic() - start

    rank.init(own_host=True)
    connected()
    if rank.number < 2:
        (dist.recv if rank.number else dist.send)(ones(1), 1 - rank.number)
        torch.cuda.synchronize()
        backend_of()._wait_for_pending_works()
    if not lose_last_rank(rank) or rank.number == 1:
        return None
    start = time.monotonic()
    dist.all_reduce(ones(4), async_op=True)
    wait_until(lambda: backend_of().get_error().name == "COMM_ERROR")  # the watchdog sets it just before it sleeps
    return in_background(send)


@on_ranks(3)
def test_the_watchdog_sleeps_under_its_lock_after_an_error(rank):
    if send := send_during_the_watchdogs_sleep(rank):
        assert is_blocked(send, 3)  # of 60 s


@on_ranks(3, TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="250")
def test_the_watchdog_sleeps_four_times_the_dump_timeout(rank):
    if send := send_during_the_watchdogs_sleep(rank):
        assert send.result(timeout=20) >= 1
