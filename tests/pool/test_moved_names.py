"""What a pool does when torch has moved a name."""

import pytest

import nbdist
from support import PATIENCE
from support.moved_names import without_name

ADDS_UP = "dist.all_reduce(t := torch.ones(1))\nassert t.item() == 2"


MOVED = [
    "_C._accelerator_synchronizeDevice",
    "_C._dispatch_keys",
    "_C._dynamo.eval_frame._FrameAction",
    "distributed.ProcessGroup._get_backend",
    "distributed.ProcessGroup._start_coalescing",
    "distributed.ProcessGroup.unbox",
    "distributed.distributed_c10d._new_group_with_tag",
    "distributed.distributed_c10d.split_group",
]


@pytest.mark.parametrize("guard", [True, False])
def test_moved_names_cost_the_guard_and_not_the_pool(tmp_path, capsys, guard):
    with nbdist.start(2, guard=guard, env=without_name(tmp_path, *MOVED)) as session:
        notice = capsys.readouterr().out
        session.run(ADDS_UP, timeout=PATIENCE)
    assert "The guard is off" in notice and (MOVED[0] in notice) == guard


def test_a_tap_that_fails_half_way_leaves_no_patch(tmp_path, capsys):
    cell = """
from nbdist._torch import patches
assert "guard" not in patches.installed() and "_collect_all" in patches.failed()["guard"]
assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
assert not hasattr(dist.Work.wait, "__code__") and not hasattr(dist.ProcessGroup.allreduce, "__code__")
"""
    with nbdist.start(2, env=without_name(tmp_path, "_C._collect_all")) as session:
        assert "The guard is off" in capsys.readouterr().out
        session.run(cell + ADDS_UP, timeout=PATIENCE)
