"""--check over NCCL, where the backward pass has its own thread and a rank runs ahead of its GPU."""

import pytest

from support import checked, silent


@pytest.mark.parametrize(
    "name", ["the input", "a checkpoint, reentrant: True", "FSDP", "tensor parallelism", "a pipeline"]
)
def test_the_origin_is_named(nccl_pool, name):
    checked.check_wrong(nccl_pool(2), name)


@pytest.mark.parametrize("name", ["overflows", "join"])
def test_a_look_alike_runs_through(nccl_pool, name):
    checked.check_right(nccl_pool(2), name)


def test_a_divergence_is_named_with_its_cause(nccl_pool):
    assert "frozen when" in str(checked.failure_of(nccl_pool(2), silent.WRONG["unfrozen"].cell))
