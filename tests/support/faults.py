"""Every kind of fault, for two or more ranks on any device. gloo and NCCL both run these."""

from dataclasses import dataclass

import pytest

import nbdist
from support import PATIENCE, wait_until

PRELUDE = """
import copy, os, signal, time
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
last, kept = world_size - 1, 100 + rank
def ones(*shape, **named):
    return torch.ones(*shape, device=device, **named)
"""

_TRAINING = """
def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), {middle}, nn.Linear(8, 4)).to(device)
def batch(number):
    return torch.randn(6, 4, generator=torch.Generator().manual_seed(number * 100 + rank)).to(device)
def step(model, optimizer, number):
    optimizer.zero_grad()
    model(batch(number)).square().mean().backward()
    optimizer.step()
def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole]).cpu()
{wrap}
model, twin = wrap(build()), wrap(build())
optimizer, twin_optimizer = (torch.optim.Adam(m.parameters(), 0.01) for m in (model, twin))
for number in range(2):
    step(model, optimizer, number)
    step(twin, twin_optimizer, number)
"""
_FULLY_SHARD = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
mesh = init_device_mesh(device.type, (world_size,))
def wrap(model):
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model
"""
DDP_MODEL = _TRAINING.format(middle="nn.Tanh()", wrap="wrap = DDP")
DDP_WITH_BUFFERS = _TRAINING.format(middle="nn.BatchNorm1d(8)", wrap="wrap = DDP")
_STATIC_DDP = _TRAINING.format(middle="nn.Tanh()", wrap="wrap = lambda model: DDP(model, static_graph=True)")
_SCALED_STEP = """
import collections
wrap, scalers = DDP, collections.defaultdict(lambda: torch.amp.GradScaler(device.type))
def step(model, optimizer, number):
    scaler = scalers[model]
    optimizer.zero_grad()
    scaler.scale(model(batch(number)).square().mean()).backward()
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
"""
_SCALED_DDP = _TRAINING.format(middle="nn.Tanh()", wrap=_SCALED_STEP)
FSDP_MODEL = _TRAINING.format(middle="nn.Tanh()", wrap=_FULLY_SHARD)

TRAINS_AS_IF_UNDISTURBED = """
model.train()
for number in range(2, 5):
    step(model, optimizer, number)
    step(twin, twin_optimizer, number)
torch.testing.assert_close(weights(model), weights(twin), rtol=0, atol=1e-6)
"""
_FAIL_IN_BACKWARD = """
def fail(gradient):
    hook.remove()
    raise KeyError("label")
def watch(module, inputs, output):
    global hook
    watcher.remove()
    hook = output.register_hook(fail)
if rank == last:
    watcher = getattr(model, "module", model)[1].register_forward_hook(watch)
step(model, optimizer, 2)
"""


@dataclass
class Fault:
    name: str
    kind: str
    blame: str
    """`first`, `last`, `ends`, `others` (all but the first), `all`, or `minority`: the last, or both of two."""
    cell: str
    mentions: str = ""
    setup: str = ""
    after: str = ""
    ranks: object = None
    timeout: float = PATIENCE


FAULTS = [
    Fault("all raise", "error", "all", "raise KeyError('label')", "KeyError: 'label'"),
    Fault("one raises", "error", "last", "assert rank != last\ndist.all_reduce(ones(1))", "AssertionError"),
    Fault("one exits", "error", "last", "if rank == last: raise SystemExit(3)\ndist.barrier()", "SystemExit"),
    Fault(
        "one is killed", "died", "last", "if rank == last: os.kill(os.getpid(), 9)\ndist.all_reduce(ones(1))", "SIGKILL"
    ),
    Fault(
        "rank 0 dies",
        "died",
        "first",
        "if rank == 0: os._exit(7)\nt = ones(1)\ndist.all_reduce(t)\nt.item()",
        "status 7",
    ),
    Fault("lone barrier", "missing", "others", "if rank == 0: dist.barrier()", "if rank == 0"),
    Fault("lone all_reduce, never read", "missing", "others", "if rank == 0: dist.all_reduce(ones(1))", "all_reduce"),
    Fault("lone all_reduce, then read", "missing", "others", "t = ones(1)\nif rank == 0: dist.all_reduce(t)\nt.item()"),
    Fault("lone async wait", "missing", "others", "if rank == 0: dist.all_reduce(ones(1), async_op=True).wait()"),
    Fault(
        "lone object collective",
        "missing",
        "others",
        "if rank == 0: dist.all_gather_object([None] * world_size, 1)",
        "all_gather_object",
    ),
    Fault("collective in a %%rank cell", "missing", "others", "dist.all_reduce(ones(1))", "%%distributed", ranks=0),
    Fault(
        "early break",
        "missing",
        "last",
        "for i in range(5):\n    if rank == last and i == 3: break\n    dist.all_reduce(ones(1))",
        "left the loop early",
    ),
    Fault(
        "lone new_group",
        "missing",
        "others",
        "if rank == 0: dist.new_group()",
        "Every rank must call new_group",
        after="t = ones(1)\ndist.all_reduce(t, group=dist.new_group())\nassert t.item() == world_size",
    ),
    Fault(
        "lone collective on a subgroup",
        "missing",
        "last",
        "if rank == 0: dist.all_reduce(ones(1), group=pair)",
        setup="pair = dist.new_group([0, last])",
        after="t = ones(1)\nif rank in (0, last):\n    dist.all_reduce(t, group=pair)\n    assert t.item() == 2",
    ),
    Fault(
        "a group's first collective fails on one rank",
        "error",
        "last",
        "dist.all_gather_into_tensor(ones(world_size, dtype=torch.int32 if rank == last else None), ones(1), fresh)",
        setup="fresh = dist.new_group()",
        after="t = ones(1)\ndist.all_reduce(t, group=fresh)\nassert t.item() == world_size",
    ),
    Fault(
        "an error, and clean-up with an operation pending",
        "error",
        "last",
        """
try:
    assert rank != last
    dist.all_reduce(ones(1), group=group, async_op=True)
    dist.all_reduce(ones(1))
finally:
    dist.destroy_process_group()""",
        "AssertionError",
        setup="group = dist.new_group()\ndist.all_reduce(ones(1), group=group)",
    ),
    Fault("recv without send", "missing", "last", "if rank == 0: dist.recv(ones(1), last)", "no matching send"),
    Fault(
        "receive cycle",
        "deadlock",
        "all",
        "dist.recv(ones(1), (rank - 1) % world_size)\ndist.send(ones(1), (rank + 1) % world_size)",
        "batch_isend_irecv",
        after="""
got = ones(1)
ops = [dist.P2POp(dist.isend, ones(1) * rank, (rank + 1) % world_size)]
ops += [dist.P2POp(dist.irecv, got, (rank - 1) % world_size)]
for work in dist.batch_isend_irecv(ops):
    work.wait()
assert got.item() == (rank - 1) % world_size""",
    ),
    Fault(
        "batched recv without send",
        "missing",
        "last",
        """
if rank == 0:
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones(1), last)]):
        work.wait()""",
        setup="dist.all_reduce(ones(1))",
        after="t = ones(1)\ndist.all_reduce(t, group=dist.new_group())\nassert t.item() == world_size",
    ),
    Fault(
        "different sizes in a batch",
        "mismatch",
        "ends",
        """
ops = [dist.P2POp(dist.isend, ones(2), last) if rank == 0 else dist.P2POp(dist.irecv, ones(3), 0)]
for work in dist.batch_isend_irecv(ops) if rank in (0, last) else ():
    work.wait()""",
        setup="dist.all_reduce(ones(1))",
    ),
    Fault(
        "lone wait for a future",
        "missing",
        "others",
        "if rank == 0: dist.all_reduce(ones(1), async_op=True).get_future().wait()",
    ),
    Fault(
        "groups in opposite order",
        "deadlock",
        "all",
        "for group in (a, b) if rank != last else (b, a):\n    dist.all_reduce(ones(1), group=group)",
        setup="a, b = dist.new_group(), dist.new_group()\ndist.all_reduce(ones(1), group=a)\n"
        "dist.all_reduce(ones(1), group=b)",
    ),
    Fault(
        "different operations",
        "mismatch",
        "minority",
        "dist.all_reduce(ones(1)) if rank != last else dist.broadcast(ones(1), 0)",
        "same order",
    ),
    Fault("different sizes", "mismatch", "minority", "dist.all_reduce(ones(3 if rank == last else 2))", "float32 [3]"),
    Fault(
        "different dtypes",
        "mismatch",
        "minority",
        "dist.all_reduce(ones(2, dtype=torch.int32 if rank == last else torch.float32))",
        "same dtype",
    ),
    Fault(
        "different reductions",
        "mismatch",
        "minority",
        "dist.all_reduce(ones(1), dist.ReduceOp.MAX if rank == last else dist.ReduceOp.SUM)",
        "MAX",
    ),
    Fault("different roots", "mismatch", "minority", "dist.broadcast(ones(1), last if rank == last else 0)", "root"),
    Fault("time-out", "timeout", "last", "if rank == last: time.sleep(600)\ndist.barrier()", "--timeout", timeout=2),
    Fault(
        "different models",
        "error",
        "last",
        "DDP(nn.Linear(2, 3 if rank == last else 2).to(device))",
        "`weight` differs between the ranks",
    ),
    Fault(
        "DDP: a step too few",
        "missing",
        "last",
        "if rank != last: step(model, optimizer, 2)",
        "every rank must run equally many",
        DDP_MODEL,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: a step too few, static graph",
        "missing",
        "last",
        "if rank != last: step(model, optimizer, 2)",
        "every rank must run equally many",
        _STATIC_DDP,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: error in backward", "error", "last", _FAIL_IN_BACKWARD, "KeyError", DDP_MODEL, TRAINS_AS_IF_UNDISTURBED
    ),
    Fault(
        "DDP: unused parameters",
        "missing",
        "last",
        """
optimizer.zero_grad()
skip = model.module[1].register_forward_hook(lambda m, i, output: output.detach() if rank == last else None)
try:
    model(batch(2)).sum().backward()
finally:
    skip.remove()""",
        "no gradient for `0.weight`, `0.bias`",
        DDP_MODEL,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: lone forward with buffers",
        "missing",
        "others",
        "if rank == 0: model.eval()(batch(9))",
        "model.module(x)",
        DDP_WITH_BUFFERS,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: a step too few, then a barrier",
        "mismatch",
        "minority",
        "if rank != last: step(model, optimizer, 2)\ndist.barrier()",
        "under `if rank != last`",
        DDP_MODEL,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: a step too few with a GradScaler",
        "missing",
        "last",
        "if rank != last: step(model, optimizer, 2)",
        "every rank must run equally many",
        _SCALED_DDP,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: a step too few with a GradScaler and a fused optimizer",
        "missing",
        "last",
        "if rank != last: step(model, optimizer, 2)",
        "every rank must run equally many",
        _SCALED_DDP.replace("0.01)", "0.01, fused=True)").replace("    scaler.unscale_(optimizer)\n", ""),
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "DDP: error between unscale_ and update",
        "error",
        "all",
        "scaler.scale(model(batch(2)).sum()).backward()\nscaler.unscale_(optimizer)\nraise KeyError('label')",
        "KeyError",
        _SCALED_DDP + "scaler = scalers[model]",
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "FSDP: a step too few",
        "missing",
        "last",
        "if rank != last: step(model, optimizer, 2)",
        "FSDP",
        FSDP_MODEL,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "FSDP: error in backward", "error", "last", _FAIL_IN_BACKWARD, "KeyError", FSDP_MODEL, TRAINS_AS_IF_UNDISTURBED
    ),
    Fault(
        "FSDP: lone full_tensor",
        "missing",
        "others",
        "if rank == 0: weights(model)",
        "full_tensor()",
        FSDP_MODEL,
        TRAINS_AS_IF_UNDISTURBED,
    ),
    Fault(
        "lone checkpoint",
        "missing",
        "others",
        "import torch.distributed.checkpoint as dcp\nif rank == 0: dcp.save({'t': ones(1)}, checkpoint_id=folder.name)",
        "checkpoint is collective",
        "import tempfile\nfolder = tempfile.TemporaryDirectory()",
    ),
]

every_fault = pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)


def failure_of(session, cell, timeout=PATIENCE, **options):
    with pytest.raises(nbdist.DistributedError) as caught:
        session.run(cell, timeout=timeout, **options)
    report = caught.value.report
    assert report.kind == "timeout" or report.seconds < timeout, f"only the time-out ended the cell: {caught.value}"
    return caught.value


def assert_works(session, lost=()):
    """The values differ from any that a fault sends, so that pairing with a stale operation shows."""
    session.run(
        f"assert rank in {list(lost)} or kept == 100 + rank\n"
        "probe = torch.full((1,), 1000.0 * (rank + 1), device=device)\n"
        "dist.all_reduce(probe)\n"
        "assert probe.item() == 500 * world_size * (world_size + 1), probe",
        timeout=PATIENCE,
    )


def check_fault(session, fault):
    everyone = list(range(session.world_size))
    blame = {"last": everyone[-1:], "first": [0], "others": everyone[1:], "all": everyone}
    blame["ends"] = [0, everyone[-1]]
    blame["minority"] = everyone[-1:] if len(everyone) > 2 else everyone
    session.run(PRELUDE + fault.setup, timeout=PATIENCE)
    error = failure_of(session, fault.cell, ranks=fault.ranks, timeout=fault.timeout)
    assert (error.report.kind, error.report.blame) == (fault.kind, blame[fault.blame]), str(error)
    assert fault.mentions in str(error)
    assert_works(session, lost=error.report.blame if fault.kind == "died" else ())
    session.run(fault.after, timeout=PATIENCE)


def assert_destroyed_groups_are_freed(session):
    cycle = "group = dist.new_group(); dist.all_reduce(torch.ones(1, device=device), group=group)\n"
    cycle += "dist.destroy_process_group(group); del group\n"
    session.run(f"{cycle}import psutil; descriptors = psutil.Process().num_fds()")
    session.run(cycle * 10)
    wait_until(lambda: set(session.run("psutil.Process().num_fds() <= descriptors").results.values()) == {"True"})
