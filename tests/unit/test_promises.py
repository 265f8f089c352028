"""Each feature that nbdist patches in says what is lost without it."""

import re
from pathlib import Path

import pytest

import nbdist
from nbdist._torch import promises
from nbdist._training.models.adapters import ADAPTERS


def test_every_feature_has_a_promise_of_its_own():
    source = "".join(file.read_text() for file in Path(nbdist.__file__).parent.rglob("*.py"))
    features = {*re.findall(r'patches\.feature\(f?"(.+?)"\)', source), *(adapter.name for adapter in ADAPTERS)}
    assert {"guard", "hold before a step", "DDP"} <= features
    assert [name for name in features if promises.lost_with(name).startswith("What nbdist promises")] == []


@pytest.mark.parametrize(
    ("feature", "promise"),
    [
        ("hold before a step", "an optimizer may step on gradients that were never reduced"),
        ("FSDP2", "the state of FSDP2 may not be reset"),
        ("the checks of loaders", "warnings of silent bugs may be missing"),
        ("something new", "promises about something new may not hold"),
    ],
)
def test_a_notice_names_the_promise_the_patch_and_the_reason(feature, promise):
    (notice,) = promises.describe_losses({feature: "AttributeError: moved"})
    assert promise in notice and f'"{feature}"' in notice and "AttributeError: moved" in notice
