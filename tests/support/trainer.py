"""Runs on the ranks: many ways to train one model, each held against training it in a single process."""

import contextlib
import os
import time

import torch
import torch.distributed as dist
from torch import nn

WIDTH, ROWS = 12, 12


class Leave(Exception):
    """Ends the cell on one rank, without an error."""


def here():
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def build():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(dist.get_world_size()))
    return nn.Sequential(*blocks).to(here())


def batch(number):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(number)).to(here())


def schedule_for(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step % 3))


ADAM = {"lr": 0.05, "eps": 0.01}  # a large eps keeps rounding errors small


def in_one_process(steps):
    model = build()
    schedule = schedule_for(optimizer := torch.optim.Adam(model.parameters(), **ADAM))
    for number in range(steps):
        optimizer.zero_grad()
        model(batch(number)).square().mean().backward()
        optimizer.step()
        schedule.step()
    return dict(model.named_parameters())


class Trainer:
    """It calls zero_grad() last, so that gradients which a fault leaves behind would show."""

    def __init__(self, kind):
        self.kind, self.rank, self.size = kind, dist.get_rank(), dist.get_world_size()
        self.fault = None
        self.framework = None
        net = build()
        for block in net:
            block[1].register_forward_hook(self._after_forward)
        self.model = self._wrap(net)
        if kind == "zero":
            from torch.distributed.optim import ZeroRedundancyOptimizer

            optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam, **ADAM)
        else:
            optimizer = torch.optim.Adam(self.model.parameters(), **ADAM)
        self.schedule = schedule_for(optimizer)
        self.scaler = torch.amp.GradScaler(here().type, 16.0, 1.1, growth_interval=3, enabled=kind == "amp")
        self.optimizer = optimizer
        if kind == "accelerate":
            from accelerate import Accelerator

            self.framework = Accelerator()
            self.model, self.optimizer = self.framework.prepare(self.model, optimizer)
        elif kind == "fabric":
            from lightning.fabric import Fabric

            self.framework = Fabric(accelerator=here().type, devices=self.size, strategy="ddp")
            self.framework.launch()
            self.model, self.optimizer = self.framework.setup(self.model, optimizer)

    @property
    def steps(self):
        return self.schedule.last_epoch

    def _wrap(self, net):
        from torch.distributed.device_mesh import init_device_mesh

        if self.kind in ("ddp", "amp", "zero"):
            return nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1e-3)
        if self.kind in ("fsdp", "mesh"):
            from torch.distributed.fsdp import fully_shard

            shape, names = ((self.size,), None) if self.kind == "fsdp" else ((self.size // 2, 2), ("copies", "shards"))
            mesh = init_device_mesh(here().type, shape, mesh_dim_names=names)
            for part in (*net, net):
                fully_shard(part, mesh=mesh)
        elif self.kind.startswith("fsdp1"):
            from torch.distributed.fsdp import FullyShardedDataParallel

            options = {"device_id": here(), "use_orig_params": self.kind == "fsdp1 with views"}
            blocks = (FullyShardedDataParallel(block, **options) for block in net)
            return FullyShardedDataParallel(nn.Sequential(*blocks), **options)
        elif self.kind == "tensor parallel":
            from torch.distributed.tensor import Replicate
            from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

            mesh = init_device_mesh(here().type, (self.size,))
            for block in net:
                parallelize_module(block[0], mesh, ColwiseParallel(output_layouts=Replicate()))
        elif self.kind == "pipeline":
            from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

            stage = PipelineStage(net[self.rank], self.rank, self.size, here())
            self.pipeline = ScheduleGPipe(stage, self.size, loss_fn=nn.functional.mse_loss)
            return net[self.rank]
        return net

    def train(self, steps, fault=None, pause=0.0):
        """`fault` is a rank, a line of the step, how many times it passes there first, and what it then does."""
        self.fault = list(fault[1:]) if fault and fault[0] == self.rank else None
        try:
            for _ in range(steps):
                self._step(pause)
        except Exception as error:
            if not isinstance(error, Leave) and not isinstance(error.__cause__, Leave):
                raise
        finally:
            self.fault = None

    def _step(self, pause):
        self._at("top")
        time.sleep(pause)
        self._backward(batch(self.steps))
        self.scaler.unscale_(self.optimizer)
        self._at("before step")
        self.scaler.step(self.optimizer)
        self._at("before update")
        self.scaler.update()
        self._at("before schedule")
        self.schedule.step()
        self._at("end")
        self.optimizer.zero_grad()

    def _backward(self, rows):
        if self.kind == "pipeline":
            self._at("before backward")
            target = torch.zeros_like(rows) if self.rank == self.size - 1 else None
            return self.pipeline.step(*[rows][: self.rank == 0], target=target)
        with torch.autocast(here().type, torch.float16, enabled=self.kind == "amp"):
            share = rows if self.kind == "tensor parallel" else rows.chunk(self.size)[self.rank]
            loss = self.model(share).float().square().mean()
        if self.kind in ("fsdp", "mesh") and torch.__version__ < "2.9" and loss.is_cpu:
            loss = loss / (2 if self.kind == "mesh" else self.size)  # there, gloo's reduce_scatter does not average
        self._at("before backward")
        self.framework.backward(loss) if self.framework else self.scaler.scale(loss).backward()
        for parameter in self.model.parameters() if self.kind == "by hand" else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.size
        return None

    def check(self):
        """On every rank at once."""
        dist.all_gather_object(seen := [None] * self.size, (self.steps, self.scaler.state_dict()))
        assert seen == seen[:1] * self.size, f"the ranks are at different steps: {seen}"
        right = list(in_one_process(self.steps).values())
        right = right[2 * self.rank : 2 * self.rank + 2] if self.kind == "pipeline" else right
        gathered = (
            self.model.summon_full_params(self.model) if self.kind.startswith("fsdp1") else contextlib.nullcontext()
        )
        with gathered:
            ours = [
                (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for p in self.model.parameters()
            ]
        torch.testing.assert_close(ours, right, rtol=0, atol=2e-4 if self.kind == "amp" else 1e-5)

    def _after_forward(self, module, inputs, output):
        self._at("forward")
        if output.requires_grad:
            output.register_hook(lambda gradient: self._at("backward"))

    def _at(self, line):
        if not self.fault or self.fault[0] != line:
            return
        self.fault[1] -= 1
        if self.fault[1] < 0:
            action, self.fault = self.fault[2], None
            if action == "mismatch":
                dist.all_reduce(extra := torch.ones(7, device=here()))
                extra.tolist()
            if action == "exit":
                torch.zeros(1, device=here()).item()  # or it is left to chance whether its peers get its gradients
                os._exit(1)
            raise Leave if action == "missing" else KeyError("injected")
