"""The statuses with which the tasks of `nbdist wrap` exit."""

import pytest

from nbdist._protocol.report import Report
from nbdist._tools.run.statuses import statuses_of_tasks


@pytest.mark.parametrize(
    ("own", "kind", "blame", "expected"),
    [
        ([0, 0], "ok", [], [0, 0]),
        ([85, 85], "error", [0, 1], [85, 85]),
        ([143, 85, None, 0], "error", [1], [85, 85, 85, 0]),
        ([3, 7, 137], "error", [1], [3, 7, 7]),
        ([143, 137], "died", [1], [137, 137]),
        ([143, None], "died", [1], [1, 1]),
        ([None, 143], "missing", [1], [1, 1]),
        ([0, 0], "deadlock", [0, 1], [1, 1]),
        ([0, 143, 85, None], "interrupted", [], [0, 143, 85, 1]),
    ],
)
def test_a_task_exits_as_its_script_or_as_the_cause(own, kind, blame, expected):
    assert statuses_of_tasks(own, Report(kind, blame, "")) == expected
