"""The judge of the random sequences excuses only what a message names."""

import pytest

from support.sequences import oracle

BEFORE = [{"model": "m", "optimizer": "first half"}, {"model": "m", "optimizer": "second half"}]


@pytest.mark.parametrize(
    ("survivor", "replaced", "message", "wrong"),
    [
        (BEFORE[0], BEFORE[1], "", ""),
        (BEFORE[0], {"model": "m"}, "It still lacks `optimizer`.", ""),
        (BEFORE[0], BEFORE[0], "It has rank 0's `optimizer.state`.", ""),
        (BEFORE[0], {"model": "m"}, "", "optimizer on rank 1"),
        (BEFORE[0], {}, "It still lacks `optimizer`.", "model on rank 1"),
        (BEFORE[0], BEFORE[0], "It still lacks `optimizers`.", "optimizer on rank 1"),
        (BEFORE[0], BEFORE[0], "Checked: `optimizer` is equal across the ranks.", "optimizer on rank 1"),
        (BEFORE[1], BEFORE[1], "Rank 0 has another `optimizer`.", "optimizer on rank 0"),
    ],
)
def test_a_recovery_is_wrong_unless_it_names_what_the_replaced_rank_lost(survivor, replaced, message, wrong):
    assert oracle.wrongly_recovered(BEFORE, {0: BEFORE[0]}, [survivor, replaced], message) == wrong


def test_no_message_excuses_a_survivors_value_for_what_was_seen_to_differ():
    after = [BEFORE[0], BEFORE[0]]
    wrong = oracle.wrongly_recovered(BEFORE, {0: BEFORE[0]}, after, "It has rank 0's `optimizer`.", {"optimizer"})
    assert wrong == "optimizer on rank 1"
