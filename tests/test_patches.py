"""The registry of patches, and what a pool does when torch has moved a name."""

import importlib.util

import pytest

import nbdist
from support import PATIENCE
from support.moved_names import without_name


@pytest.fixture
def patches():
    """An empty registry."""
    spec = importlib.util.find_spec("nbdist._guard.patches")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def owner():
    class Base:
        inherited = "old"

    class Owner(Base):
        @staticmethod
        def static():
            return "old"

    return Owner


def test_a_feature_that_works_stays(patches, owner):
    with patches.feature("one"):
        patches.replace(owner, "inherited", "new")
    assert (owner.inherited, patches.installed(), patches.failed()) == ("new", ["one"], {})


def test_a_missing_name_rolls_the_whole_feature_back(patches, owner):
    before, undone = dict(vars(owner)), []
    with patches.feature("one"):
        patches.on_rollback(lambda: undone.append("hook"))
        patches.on_rollback(lambda: 1 / 0)
        patches.replace(owner, "inherited", "new")
        patches.replace(owner, "static", "new")
        patches.replace(owner, "static", "newer")
        patches.replace(owner, "moved", "new")
    assert (dict(vars(owner)), undone, patches.installed()) == (before, ["hook"], [])
    assert "moved" in patches.failed()["one"]


def test_an_inner_feature_fails_alone_but_falls_with_the_outer(patches, owner):
    with patches.feature("outer"):
        with patches.feature("broken"):
            patches.replace(owner, "moved", "new")
        with patches.feature("inner"):
            patches.replace(owner, "inherited", "new")
        seen = owner.inherited, patches.installed()
        raise RuntimeError
    assert seen == ("new", ["inner"])
    assert (owner.inherited, patches.installed(), list(patches.failed())) == ("old", [], ["broken", "outer"])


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
from nbdist._guard import patches
assert "guard" not in patches.installed() and "_collect_all" in patches.failed()["guard"]
assert not torch._C._dispatch_has_kernel_for_dispatch_key("c10d::barrier", "BackendSelect")
assert not hasattr(dist.Work.wait, "__code__") and not hasattr(dist.ProcessGroup.allreduce, "__code__")
"""
    with nbdist.start(2, env=without_name(tmp_path, "_C._collect_all")) as session:
        assert "The guard is off" in capsys.readouterr().out
        session.run(cell + ADDS_UP, timeout=PATIENCE)
