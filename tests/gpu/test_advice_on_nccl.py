import pytest

from support import mistakes


@pytest.mark.parametrize("mistake", mistakes.MISTAKES[::4], ids=lambda mistake: mistake.name)
def test_the_advice_names_the_cause_and_following_it_mends_the_cell(nccl_pool, mistake, tmp_path):
    mistakes.check_mistake(nccl_pool(2), mistake, tmp_path)
