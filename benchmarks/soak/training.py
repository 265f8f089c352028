"""Runs on the ranks: several ways to train one model, each checked against training it in a single process."""

import copy
import itertools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

STEPS, WIDTH, ROWS = 4, 12, 12
RANK, SIZE = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


class Leave(Exception):
    """Ends the cell on one rank, without an error."""


def build():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(SIZE))).to(DEVICE)


def batch(number):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(number)).to(DEVICE)


def trajectory():
    model = build()
    states, optimizer = [copy.deepcopy(model.state_dict())], torch.optim.SGD(model.parameters(), 0.5)
    for number in range(STEPS):
        optimizer.zero_grad()
        model(batch(number)).square().mean().backward()
        optimizer.step()
        states.append(copy.deepcopy(model.state_dict()))
    return states


class Training:
    def __init__(self, kind):
        self.kind, self.reference, self.model = kind, trajectory(), build()
        self._countdown, self._action = -1, None
        for block in self.model:
            block[0].register_forward_hook(self._after_forward)
        self.shards = {"fsdp": SIZE, "mesh": 2}.get(kind)
        if self.shards:
            shape, names = ((SIZE,), None) if kind == "fsdp" else ((SIZE // 2, 2), ("replicate", "shard"))
            mesh = init_device_mesh(DEVICE.type, shape, mesh_dim_names=names)
            for part in (*self.model, self.model):
                fully_shard(part, mesh=mesh)
        elif kind == "pipeline":
            stage = PipelineStage(self.model[RANK], RANK, SIZE, DEVICE)
            self.schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        self.wrapped = self.model
        if kind in ("ddp", "amp"):
            self.wrapped = nn.parallel.DistributedDataParallel(self.model, bucket_cap_mb=1e-3)
        self.scaler = torch.amp.GradScaler(DEVICE.type, 256.0, growth_interval=10**9, enabled=kind == "amp")
        named = self.model.named_parameters()
        self.mine = {name: p for name, p in named if kind != "pipeline" or name.startswith(f"{RANK}.")}
        self.optimizer = torch.optim.SGD(self.mine.values(), 0.5)

    def train(self):
        with torch.no_grad():
            for name, parameter in self.mine.items():
                self._local(parameter).copy_(self._share(self.reference[0][name]))
        for number in range(STEPS):
            self.optimizer.zero_grad()
            self._tick()
            if self.kind != "pipeline":
                with torch.autocast(DEVICE.type, torch.float16, enabled=self.kind == "amp"):
                    loss = self.wrapped(batch(number).chunk(SIZE)[RANK]).float().square().mean()
                self.scaler.scale(loss).backward()
            elif RANK == 0:
                self.schedule.step(batch(number))
            else:
                self.schedule.step(target=torch.zeros(ROWS, WIDTH, device=DEVICE) if RANK == SIZE - 1 else None)
            self.scaler.unscale_(self.optimizer)
            self._tick()
            self.scaler.step(self.optimizer)
            self.scaler.update()

    def train_until(self, victim, moment, action):
        self._countdown, self._action = moment if victim == RANK else -1, action
        try:
            for _ in itertools.count():
                self.train()
        except Exception as error:
            if not isinstance(error, Leave) and not isinstance(error.__cause__, Leave):
                raise
        finally:
            self._countdown = -1

    def check(self, steps=range(STEPS + 1)):
        """Wherever training was cut off, each tensor must be one that a single process passes through."""
        tolerance = 2e-4 if self.kind == "amp" else 1e-5
        for name, parameter in self.mine.items():
            candidates = (self._share(self.reference[step][name]) for step in steps)
            assert any(torch.allclose(self._local(parameter), c, atol=tolerance) for c in candidates), (
                f"{name} is wrong"
            )

    def _local(self, parameter):
        return parameter.to_local() if self.shards else parameter

    def _share(self, tensor):
        return tensor.chunk(self.shards)[RANK % self.shards] if self.shards else tensor

    def _after_forward(self, module, inputs, output):
        self._tick()
        if output.requires_grad:
            output.register_hook(lambda gradient: self._tick())

    def _tick(self):
        self._countdown -= 1
        if self._countdown == 0:
            if self._action == "mismatch":
                dist.all_reduce(extra := torch.ones(7, device=DEVICE))
                extra.tolist()
            raise Leave if self._action == "missing" else KeyError("injected")
