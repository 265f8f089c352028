import pytest
import torch.distributed as dist

from support.faults import PRELUDE


@pytest.mark.skipif(not hasattr(dist.ProcessGroup, "register_pre_hook"), reason="groups have hooks since torch 2.14")
def test_a_hook_on_a_group_sees_a_plain_call(nccl_pool):
    cell = """
dist.all_reduce(ones(1))
seen = []
dist.group.WORLD.register_pre_hook(1, lambda *_: seen.append(1))
dist.all_reduce(ones(1))
dist.group.WORLD.unregister_pre_hook(1)
assert seen == [1], seen"""
    # A pool of its own, since no call skips the dispatcher afterwards, and a healed group has lost its hooks.
    nccl_pool(2, env={"HAS_HOOKS": "1"}).run(PRELUDE + cell)
