"""Whatever a user does around a training, it stays the same run. `make soak` plays a thousand such sequences."""

import shutil

import pytest

from support.sequences import Finding, play, player
from support.sequences.clients import NotebookClient
from support.sequences.plans import Action, Plan
from support.sequences.stage import Stage

SEEDS = [0, 2, 13, 20, 26, 32, 153, 163, 194, 236]
"""Between them they have every action, and new kernels and pools."""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("sequences")) as stage:
        yield stage


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sequence_ends_as_an_undisturbed_run(stage, seed):
    play(stage, seed)


def _draw_a_number(stage, message):
    stage.notebook.run("%%rank 1\ntorch.rand(1)")
    return message


def _skip_the_schedule(stage, message):
    stage.notebook.run("%%distributed\nby_epoch.last_epoch -= 1")
    return message


def _remove_the_saves(stage, message):
    for save in stage.folder.glob("saves-*/*/"):
        shutil.rmtree(save)
    return message


def _say_nothing(stage, message):
    return ""


_FINISH = Action("finish")
_SAVE_IN_MID_EPOCH = [Action("pause"), Action("save", ("all",)), Action("stop")]


@pytest.mark.parametrize(
    ("magic", "harm", "actions", "finding"),
    [
        ("%dist_peek", _draw_a_number, [_FINISH, Action("peek", ("step",))], "changed random state on rank 1"),
        ("%dist_restore", _skip_the_schedule, [_FINISH, Action("rebuild", ("restore",))], "another by_epoch on rank 0"),
        ("%dist_restore", _say_nothing, [*_SAVE_IN_MID_EPOCH, Action("restore", ("folder",))], "without a word"),
        ("%dist_recover", _say_nothing, [Action("kill", (0,)), Action("recover")], "history on rank 0"),
        ("%dist_status", _remove_the_saves, [Action("view", ("status",))], "cannot be restored"),
    ],
)
def test_a_planted_fault_is_found(stage, monkeypatch, magic, harm, actions, finding):
    def do_harm(client, cell, method=None):
        message = do(client, cell, method)
        return harm(stage, message) if cell.startswith(magic) else message

    do = NotebookClient.do
    plan = Plan(seed=-1, workload="sampler", save_every=3, watch=None, new_processes=False, actions=())
    user = player.Player(stage, plan)
    try:
        for action in [Action("first_day", (4, "forward")), *actions[:-1]]:
            user.play(action)
        monkeypatch.setattr(NotebookClient, "do", do_harm)
        monkeypatch.setattr(player, "SECONDS_TO_FINISH_A_SAVE", 0)
        with pytest.raises(Finding, match=finding):
            user.play(actions[-1])
    finally:
        stage.notebook.run("%dist_reset")
        user.tidy()
