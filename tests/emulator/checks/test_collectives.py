"""NCCL's results when nothing goes wrong."""

import pytest
import torch
import torch.distributed as dist
from emulator.checks.ranks import on_ranks, ones
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

COUNTS = (1, 7, 150_001)  # fewer than the ranks, uneven among them, and more than a buffer holds


def inputs_of(rank, count):
    """Every rank's input. Small whole numbers add up exactly in any order."""
    generator = torch.Generator().manual_seed(count)
    return torch.randint(1, 5, (rank.size, count), generator=generator).float().cuda()


def check_reductions(rank, inputs):
    expectations = {
        dist.ReduceOp.SUM: inputs.sum(0),
        dist.ReduceOp.AVG: inputs.mean(0),
        dist.ReduceOp.PRODUCT: inputs.prod(0),
        dist.ReduceOp.MAX: inputs.amax(0),
        dist.ReduceOp.MIN: inputs.amin(0),
    }
    for op, expected in [*expectations.items(), (dist._make_nccl_premul_sum(0.5), inputs.sum(0) / 2)]:
        dist.all_reduce(tensor := inputs[rank.number].clone(), op)
        assert_close(tensor, expected)
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.uint8):
        dist.all_reduce(tensor := inputs[rank.number].to(dtype))
        assert tensor.equal(inputs.sum(0).to(dtype))


def check_rooted_collectives(rank, inputs, root):
    is_root, mine = rank.number == root, inputs[rank.number]
    dist.broadcast(tensor := mine.clone(), root)
    assert tensor.equal(inputs[root])
    dist.reduce(tensor := mine.clone(), root)
    assert tensor.equal(inputs.sum(0) if is_root else mine)
    dist.gather(mine, list(gathered := torch.zeros_like(inputs)) if is_root else None, root)
    assert not is_root or gathered.equal(inputs)
    dist.scatter(tensor, list(inputs) if is_root else None, root)
    assert tensor.equal(mine)


def check_exchanges(rank, inputs):
    mine, following, preceding = inputs[rank.number], (rank.number + 1) % rank.size, (rank.number - 1) % rank.size
    dist.all_gather(list(gathered := torch.zeros_like(inputs)), mine)
    assert gathered.equal(inputs)
    dist.reduce_scatter(tensor := torch.zeros_like(mine), list(inputs + rank.number))
    assert tensor.equal(mine * rank.size + sum(range(rank.size)))
    dist.all_to_all_single(gathered, inputs + rank.number)
    assert gathered.equal(mine + torch.arange(rank.size, device="cuda")[:, None])
    ring = [dist.P2POp(dist.isend, mine, following), dist.P2POp(dist.irecv, tensor, preceding)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert tensor.equal(inputs[preceding])


@pytest.mark.parametrize(("size", "own_host"), [(1, False), (2, False), (3, True), (4, False)])
@on_ranks(4)
def test_results(rank, size, own_host):
    if rank.number >= size:
        return
    rank.size = size
    rank.init(own_host=own_host)
    for count in COUNTS:
        inputs = inputs_of(rank, count)
        check_reductions(rank, inputs)
        check_exchanges(rank, inputs)
        for root in range(size):
            check_rooted_collectives(rank, inputs, root)
    dist.destroy_process_group()


@on_ranks(2)
def test_a_work_reports_success(rank):
    rank.init()
    assert dist.all_reduce(ones(1), async_op=True).get_future_result().wait() == 0  # WorkResult.SUCCESS


@on_ranks(3)
def test_a_split_makes_a_group(rank):
    rank.init(eager=True)
    group = dist.split_group(split_ranks=[[0, 2]])
    if rank.number != 1:
        dist.all_reduce(tensor := ones(1) * rank.number + 1, group=group)
        assert tensor.item() == 4


def trained(rank, wrap, device):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 4)).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for x in torch.randn(4, 6, 4, generator=torch.Generator().manual_seed(rank.number)).to(device):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [(p.full_tensor() if hasattr(p, "full_tensor") else p).cpu() for p in model.parameters()]


def sharded(model):
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    return model


@on_ranks(3)
def test_training_agrees_with_gloo(rank):
    rank.init()
    gloo = dist.new_group(backend="gloo")
    expected = trained(rank, lambda model: DistributedDataParallel(model, process_group=gloo), "cpu")
    assert_close(trained(rank, DistributedDataParallel, "cuda"), expected)
    assert_close(trained(rank, sharded, "cuda"), expected)
