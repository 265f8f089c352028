"""A step of each kind of parallelism, in plain torch, on two ranks.

Each function in WORKLOADS takes the rank's device, builds a small model on the default group, and returns its step.
The models are small so that the host's work shows, as it does when a GPU waits for it.

Run by itself, under torchrun or `nbdist run`, this file times the workloads that it is given. That suits a profiler.
"""

import functools
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH = 64
BATCH = 16
BLOCKS = 8


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks(count, device):
    return nn.Sequential(*(Block() for _ in range(count))).to(device)


def training_step(model, batch, optimizer_class=torch.optim.AdamW):
    optimizer = optimizer_class(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def ddp(device):
    layers = []
    for _ in range(4):
        layers += [nn.Linear(512, 512), nn.ReLU()]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    return training_step(model, torch.randn(256, 512, device=device), torch.optim.SGD)


def ddp_cnn(device):
    """DDP broadcasts BatchNorm's buffers before each forward pass."""
    layers = []
    for channels in (3, 16, 16, 16):
        layers += [nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)]
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    return training_step(model, torch.randn(8, 3, 16, 16, device=device))


def tensor_parallel(device):
    torch.manual_seed(0)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = blocks(BLOCKS, device)
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return training_step(model, torch.randn(BATCH, WIDTH, device=device))


def fsdp2(device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    model = blocks(BLOCKS, device)
    for block in model:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    return training_step(model, torch.randn(BATCH, WIDTH, device=device))


def pipeline(device):
    micro_batches = 16
    model = blocks(2, device)
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), device)
    schedule = Schedule1F1B(stage, micro_batches, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = torch.randn(micro_batches * BATCH, WIDTH, device=device)
    target = torch.randn_like(batch)

    def step():
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(batch)
        else:
            schedule.step(target=target)
        optimizer.step()

    return step


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tokens, received_counts, sent_counts):
        ctx.counts = (sent_counts, received_counts)
        received = tokens.new_empty(sum(received_counts), WIDTH)
        dist.all_to_all_single(received, tokens.contiguous(), received_counts, sent_counts)
        return received

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.counts), None, None


class Experts(nn.Module):
    """One expert on each rank. The router is noisy, so the splits are uneven and change from step to step."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, dist.get_world_size())
        self.expert = Block()

    def forward(self, tokens):
        scores = self.router(tokens)
        weights, choices = (scores + torch.randn_like(scores)).softmax(-1).max(-1)
        order = choices.argsort()
        sent = torch.bincount(choices, minlength=dist.get_world_size())
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        sent_counts = sent.tolist()
        received_counts = received.tolist()
        dispatched = AllToAll.apply(tokens[order], received_counts, sent_counts)
        combined = AllToAll.apply(self.expert(dispatched), sent_counts, received_counts)
        return weights[:, None] * combined[order.argsort()]


def experts(device):
    model = nn.Sequential(*(Experts() for _ in range(4))).to(device)
    return training_step(model, torch.randn(128, WIDTH, device=device))


def async_gradients(device):
    model = blocks(BLOCKS, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = torch.randn(BATCH, WIDTH, device=device)
    works = []

    def reduce(parameter):
        parameter.grad /= dist.get_world_size()
        works.append(dist.all_reduce(parameter.grad, async_op=True))

    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), 0)
        parameter.register_post_accumulate_grad_hook(reduce)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        for work in works:
            work.wait()
        works.clear()
        optimizer.step()

    return step


def pass_on(sent, received):
    """Starts a send to the next rank and a receive from the previous one."""
    rank = dist.get_rank()
    size = dist.get_world_size()
    send = dist.P2POp(dist.isend, sent, (rank + 1) % size)
    receive = dist.P2POp(dist.irecv, received, (rank - 1) % size)
    return dist.batch_isend_irecv([send, receive])


def ring(device):
    sent = torch.zeros(1024, device=device)
    received = torch.empty_like(sent)

    def step():
        for work in pass_on(sent, received):
            work.wait()

    return step


def all_reduce(device):
    tensor = torch.zeros(1, device=device)
    return lambda: dist.all_reduce(tensor)


def all_reduce_4mb(device):
    tensor = torch.zeros(1_000_000, device=device)
    return lambda: dist.all_reduce(tensor)


class Rotate(torch.autograd.Function):
    """Passes a tensor to the next rank. On two ranks that is the previous one too, where its gradient belongs."""

    @staticmethod
    def forward(ctx, sent):
        received = torch.empty_like(sent, memory_format=torch.contiguous_format)
        for work in pass_on(sent.contiguous(), received):
            work.wait()
        return received

    @staticmethod
    def backward(ctx, gradient):
        return Rotate.apply(gradient)


class RingAttention(nn.Module):
    """Each rank has a part of the sequence. Keys and values go round the ring, and the partial results are merged."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key_value = nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x):
        query = self.query(x) / WIDTH**0.5
        key_value = self.key_value(x)
        outputs = []
        log_sums = []
        for hop in range(dist.get_world_size()):
            if hop:
                key_value = Rotate.apply(key_value)
            key, value = key_value.chunk(2, -1)
            scores = query @ key.mT
            outputs.append(scores.softmax(-1) @ value)
            log_sums.append(scores.logsumexp(-1, keepdim=True))
        shares = torch.stack(log_sums).softmax(0)
        return x + (shares * torch.stack(outputs)).sum(0)


def ring_attention(device):
    model = nn.Sequential(*(RingAttention() for _ in range(BLOCKS))).to(device)
    return training_step(DistributedDataParallel(model), torch.randn(2, 32, WIDTH, device=device))


class SequenceParallelBlock(Block):
    def forward(self, x):
        whole = funcol.all_gather_tensor_autograd(x, 0, dist.group.WORLD)
        partial = self.down(self.up(whole).relu())
        return x + funcol.reduce_scatter_tensor_autograd(partial, "sum", 0, dist.group.WORLD)


def compiled(device):
    """Both graphs hold functional collectives. The emulator cannot run the kernels that Inductor writes."""
    backend = "aot_eager" if "GPU_EMULATOR_DEVICES" in os.environ else "inductor"
    model = nn.Sequential(*(SequenceParallelBlock() for _ in range(4))).to(device)
    model.compile(backend=backend, fullgraph=True)
    return training_step(model, torch.randn(BATCH, WIDTH, device=device))


def torchtitan(device):
    from speed import titan  # only this workload needs torchtitan installed

    return titan.build()


def isends(count, device):
    """Posts many messages before it waits for any. A message should cost the same however many are pending."""
    tensor = torch.zeros(1, device=device)
    peer = 1 - dist.get_rank()
    post = dist.isend if peer else dist.irecv

    def step():
        works = [post(tensor, peer) for _ in range(count)]
        for work in works:
            work.wait()

    return step


WORKLOADS = {
    "ddp": ddp,
    "ddp-cnn": ddp_cnn,
    "tensor-parallel": tensor_parallel,
    "fsdp2": fsdp2,
    "pipeline": pipeline,
    "experts": experts,
    "async-gradients": async_gradients,
    "ring": ring,
    "all-reduce": all_reduce,
    "all-reduce-4mb": all_reduce_4mb,
    "ring-attention": ring_attention,
    "compiled": compiled,
}
ON_GLOO = {
    "torchtitan": torchtitan,
    "isends-2000": functools.partial(isends, 2000),
    "isends-20000": functools.partial(isends, 20_000),
}


def join():
    """Joins the default group, with NCCL if there are GPUs, and returns this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def main(count, names):
    device = join()
    for name in names or WORKLOADS:
        step = (WORKLOADS | ON_GLOO)[name](device)
        for _ in range(3):
            step()
        began = time.perf_counter()
        cpu_began = time.thread_time()
        for _ in range(count):
            step()
        cpu = 1e3 * (time.thread_time() - cpu_began) / count
        wall = 1e3 * (time.perf_counter() - began) / count
        if dist.get_rank() == 0:
            print(f"{name}: {wall:.3f} ms a step, with {cpu:.3f} ms of the main thread's CPU time", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__" and "__file__" in globals():  # a cell has no file
    main(int(sys.argv[1]), sys.argv[2:])
