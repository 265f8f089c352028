"""`%dist_verify` on NCCL, where a backward pass has a thread of its own, and a fault aborts kernels."""

import os

import pytest

from support import verifying

# A few of each kind. `make test-gpu ARGS="-k verifying"` with NBDIST_WHOLE_SUITES=1 runs all.
WHOLE = os.environ.get("NBDIST_WHOLE_SUITES")
MISTAKES = list(verifying.MISTAKES) if WHOLE else ["a mean of unequal means", "no all_reduce in the backward pass"]
ONLY_ON_GLOO = "sparse gradients"
RIGHT = [name for name in verifying.RIGHT if name != ONLY_ON_GLOO] if WHOLE else ["checkpointing"]


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_placed_and_its_mended_form_passes(nccl_pool, name):
    verifying.check_mistake(nccl_pool(2), verifying.MISTAKES[name])


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_step_passes(nccl_pool, name):
    verifying.check_words(nccl_pool(2), verifying.RIGHT[name])


@pytest.mark.parametrize("model", ["DDP", "FSDP2"])
def test_training_goes_on_bit_for_bit_after_an_abort(nccl_pool, model):
    verifying.check_nothing_changes(nccl_pool(2), model, "an error on one rank")
