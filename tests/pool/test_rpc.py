"""torch.distributed.rpc in cells."""

import pytest

import nbdist

START = """
from torch.distributed import rpc
rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size)
"""
CALL = "answer = rpc.rpc_sync(f'w{(rank + 1) % world_size}', torch.add, (torch.ones(1), rank)).item()\n"


def test_it_starts_again_after_a_shutdown_on_any_port(pool):
    session = pool(3)
    session.run(START + CALL + "held = rpc.remote('w0', torch.add, (torch.ones(1), 1))\nheld.to_here()\nrpc.shutdown()")
    session.run(
        """
options = rpc.TensorPipeRpcBackendOptions(init_method=f"tcp://localhost:{1 + rank}", num_worker_threads=2)
rpc.init_rpc(f"w{rank}", rpc_backend_options=options)
"""
    )
    session.run(CALL + "del held\nrpc.shutdown()\ndist.barrier()")
    assert session.pull("answer") == [1, 2, 3]


def test_a_rank_that_only_serves_is_no_hang(pool):
    session = pool(3)
    session.run(START + "import time\ndef serve(): time.sleep(1.5); dist.send(torch.tensor([rank]), 0)")
    session.run("rpc.rpc_async('w1', serve)\ngot = torch.tensor([0])\ndist.recv(got, 1)", ranks=0)
    session.run("if rank == 0: rpc.rpc_sync('w2', time.sleep, (1.5,))\nrpc.shutdown()")
    assert session.pull("got", 0).item() == 1


def test_servers_are_released_when_their_client_fails_and_the_cell_can_run_again(pool):
    session = pool(3)
    with pytest.raises(nbdist.RankError) as raised:
        session.run(START + "kept = rank\nassert rank != 0\nrpc.shutdown()", timeout=60)
    assert raised.value.report.blame == [0]
    session.run(START + CALL + "rpc.shutdown()")
    assert session.pull("kept") == [0, 1, 2]


def test_it_starts_again_after_a_rank_was_replaced(pool):
    session = pool(3)
    session.run(START)
    session.restart(1)
    session.run(START + CALL + "rpc.shutdown()")
    assert session.pull("answer") == [1, 2, 3]


def test_a_rank_that_stays_away_and_a_wrong_size_are_named(pool):
    session = pool(3)
    with pytest.raises(nbdist.HangError) as raised:
        session.run(START, ranks=[0, 1])
    assert raised.value.report.blame == [2] and "init_rpc" in raised.value.report.summary
    with pytest.raises(nbdist.RankError, match="init_rpc was given world_size=8, but the pool has 3"):
        session.run("torch.distributed.rpc.init_rpc('w', rank=rank, world_size=8)")


def test_forty_ranks(capsys):
    """Stock torch fails here, with "connect: Resource temporarily unavailable"."""
    with nbdist.start(40, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        session.run("import os\nos.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])")
        session.run(START + "answer = rpc.rpc_sync('w7', torch.add, (torch.ones(1), rank)).item()\nrpc.shutdown()")
        assert session.pull("answer") == list(range(1, 41))
    assert "40 RPC workers share" in capsys.readouterr().out
