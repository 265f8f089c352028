"""Saves with the state, and the random generator, on GPUs."""

from support import resuming


def test_a_resumed_run_is_the_same_run(nccl_pool):
    resuming.check_resuming(nccl_pool(2), "epochs")
