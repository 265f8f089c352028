import pytest

from support import mistakes

NAMES = (
    "uneven loaders",
    "a skipped batch",
    "a barrier on the main rank, amid training",
    "a detach in the model",
    "a file that is written later",
)
CHOSEN = [mistake for mistake in mistakes.MISTAKES if mistake.name in NAMES]


@pytest.mark.parametrize("mistake", CHOSEN, ids=lambda mistake: mistake.name)
def test_the_advice_names_the_cause_and_following_it_mends_the_cell(nccl_pool, mistake, tmp_path):
    mistakes.check_mistake(nccl_pool(2), mistake, tmp_path)
