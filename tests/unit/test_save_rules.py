"""Which saves are loaded, and which may be removed."""

import random

import pytest

from nbdist._diagnosis import saves as rules
from nbdist._diagnosis.saves import RankSummary
from nbdist._protocol.saves import Saved
from support import share_of


def saved(number, variables="model opt", after=(), nan="", ranks=(0, 1)):
    return Saved(
        folder=None,
        name=str(number),
        sequence=number,
        variables=dict.fromkeys(variables.split(), ranks),
        world_size=2,
        size=1,
        age=0,
        ancestors=frozenset(map(str, after)),
        not_finite=frozenset((key.partition(".")[0], key) for key in nan.split()),
    )


def run_of(*nans):
    return [saved(number, after=range(number), nan=nan) for number, nan in enumerate(nans)]


@pytest.mark.parametrize(
    ("saves", "removed", "loaded"),
    [
        (run_of("", ""), [], 1),
        (run_of("", "", ""), [0], 2),
        (run_of("", "", "model.w", "model.w", "model.w"), [0, 2], 1),
        (run_of("", "model.w", "", ""), [0, 1], 3),
        (run_of("model.mask", "model.mask", "model.mask"), [0], 2),
        (run_of("model.mask", "model.mask model.w", "model.mask model.w"), [], 0),
        ([saved(0), saved(1), saved(2, after=[1]), saved(3, after=[1, 2])], [1], 3),
        ([saved(0), saved(1, "model", after=[0]), saved(2, "model", after=[0, 1])], [], 2),
        ([saved(0), saved(1, after=[0], ranks=(0,)), saved(2, after=[0, 1], ranks=(0,))], [], 2),
        ([saved(0, "model"), saved(1, after=[0], nan="opt.m"), saved(2, after=[0, 1], nan="opt.m")], [0], 2),
    ],
)
def test_what_is_removed_and_what_is_loaded(saves, removed, loaded):
    assert [save.sequence for save in rules.superseded(saves)] == removed
    assert rules.best_for("model", saves).sequence == loaded


def test_overwriting_spares_only_a_save_that_is_finite_where_the_new_one_is_not():
    others = [saved(0), saved(1, nan="model.w"), saved(2, "step")]
    assert rules.overwritten(others, saved(3)) == others
    assert rules.overwritten(others, saved(3, nan="model.w")) == others[1:]


@pytest.mark.parametrize("seed", range(share_of(50)))
def test_each_run_keeps_its_last_save_and_its_last_finite_one(seed):
    chance, folder, history = random.Random(seed), [], {run: [] for run in range(3)}
    for number in range(40):
        run = history[chance.randrange(3)]
        run.append(saved(number, after=[each.sequence for each in run], nan=chance.choice(["", "model.w"])))
        folder.append(run[-1])
        folder = [save for save in folder if save not in rules.superseded(folder)]
        for each in filter(None, history.values()):
            assert each[-1] in folder
            assert all(save in folder for save in [save for save in each if not save.not_finite][-1:])
        assert len(folder) <= 2 * len(history) + 1


@pytest.mark.parametrize(
    ("moments", "checksums", "apart"),
    [
        (({"world": 9}, {"world": 9}), "aa", None),
        (({"world": 9}, {"world": 9}), "ab", None),
        (({"world": 9}, {"world": 12}), "aa", None),
        (({"world": 9}, {"world": 12}), "ab", "model"),
        (({"world": 9, "own group": 1}, {"world": 9}), "ab", None),
    ],
)
def test_replicas_are_apart_only_if_they_differ_and_were_saved_at_other_moments(moments, checksums, apart):
    summaries = [RankSummary(rank, moments[rank], [("model", (0, 1), checksums[rank])], []) for rank in (0, 1)]
    assert rules.replicas_apart(summaries) == apart
