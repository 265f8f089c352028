"""Warnings for the bugs that raise nothing."""

import pytest

import nbdist
from support import silent


@pytest.mark.parametrize("name", silent.WRONG)
def test_it_is_named_with_its_cause(warm_pool, name):
    silent.check_wrong(warm_pool(2), name)


@pytest.mark.parametrize("name", silent.RIGHT)
def test_a_look_alike_is_quiet(warm_pool, name):
    silent.check_right(warm_pool(2), name)


def test_a_warning_shows_once_for_an_object_and_can_be_ignored(warm_pool):
    session, cell = warm_pool(2), silent.WRONG["bypassed"].cell
    assert silent.warnings_of(session, cell, ignore="nan, diverged") == []
    assert [len(session.run(cell).report.warnings) for _ in range(2)] == [1, 0]
    with pytest.raises(nbdist.OptionError, match="The codes are diverged"):
        session.run(cell, ignore=["diverge"])


def test_fsdp_never_gathers_shards_of_different_modules(warm_pool):
    silent.check_fsdp_units_never_mix(warm_pool(2))
