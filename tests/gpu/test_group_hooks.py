import pytest
import torch.distributed as dist

from support.faults import PRELUDE, failure_of

REGISTER = """
world, seen = dist.group.WORLD, []
def hooks_that_run():
    seen.clear()
    dist.all_reduce(torch.ones(1))
    try:
        dist.all_reduce(torch.tensor([float("nan")]))
    except RuntimeError:
        seen.append("nan")
    return set(seen)
assert hooks_that_run() == set()
world.register_pre_hook(1, lambda *_: seen.append("pre"))
world.register_post_hook(1, lambda *_: seen.append("post"))
world.register_pre_hook(2, lambda *_: seen.append("gone"))
world.unregister_pre_hook(2)
check = torch._C._distributed_c10d.NanCheckHook.attach(world)
assert hooks_that_run() == {"pre", "post", "nan"}"""
CHANGE = """
assert hooks_that_run() == {"pre", "post", "nan"}
check.remove()
world.unregister_pre_hook(1)
world.register_pre_hook(3, lambda *_: seen.append("late"))
assert hooks_that_run() == {"post", "late"}"""


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="groups have hooks since torch 2.14")
def test_the_hooks_on_a_group_see_plain_calls_and_outlast_a_healing(nccl_pool):
    session = nccl_pool(2, env={"HAS_HOOKS": "1"})  # a pool of its own, since no call skips the dispatcher afterwards
    session.run(PRELUDE + REGISTER)
    assert failure_of(session, "if rank: dist.all_reduce(ones(1))").report.kind == "missing"
    session.run(CHANGE)
