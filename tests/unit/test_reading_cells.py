"""Which cells may run on a kept pool without the user's consent."""

import pytest

from nbdist._client.reading_cells import only_reads


@pytest.mark.parametrize(
    "source",
    [
        "",
        "step",
        "print(f'{step:4d}', losses[-3:], sep=' ')",
        "assert step == 20 and not len(losses) > 2 * step, 'behind'",
        "if rank == 0:\n    print(model.weight.shape)",
    ],
)
def test_a_cell_that_only_reads(source):
    assert only_reads(source)


@pytest.mark.parametrize(
    "source",
    [
        "step = 0",
        "step += 1",
        "print(step := 0)",
        "model.weight.data[:] = 0",
        "del model",
        "import model",
        "def model(): pass",
        "set_up()",
        "print(model.reset_parameters())",
        "print(*batches)",
        "list(batches)",
        "[0 for _ in batches]",
        "for step in range(3): pass",
        "await training",
        "exec(text)",
        "%run set_up.py",
        "!rm -r checkpoints",
    ],
)
def test_a_cell_that_may_change_something(source):
    assert not only_reads(source)
