"""The checks read a GPU without waiting for it."""

import pytest

from support import silent

WRONG = ["bypassed", "a replicated DTensor", "no sampler, under FSDP", "a dict in another order", "a new head", "NaN"]
WRONG += ["a layer left out of the average", "experts under one key", "shards saved by one rank"]


@pytest.mark.parametrize("name", WRONG)
def test_it_is_named_with_its_cause(nccl_pool, name):
    silent.check_wrong(nccl_pool(2), name)


@pytest.mark.parametrize("name", ["BatchNorm", "local SGD", "tensor parallelism", "gossip before each step"])
def test_a_look_alike_is_quiet(nccl_pool, name):
    silent.check_right(nccl_pool(2), name)


def test_fsdp_never_gathers_shards_of_different_modules(nccl_pool):
    silent.check_fsdp_units_never_mix(nccl_pool(2))
