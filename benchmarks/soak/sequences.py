"""Random sequences of training, looking, saving, crashing and resuming. Each must end as an undisturbed run does."""

import collections
import os
import tempfile
from pathlib import Path
from unittest import mock

from support.sequences import Finding, plans, play
from support.sequences.stage import Stage

ROUNDS = 1000


def run(chance, share, slice_of_seeds=slice(None), replay=()):
    first = chance.randrange(10**6)
    seeds = replay or range(first, first + round(ROUNDS * share))[slice_of_seeds]
    endings = collections.Counter()
    actions = collections.Counter()
    with tempfile.TemporaryDirectory(prefix="nbdist-soak-") as folder:
        state_folder = {"XDG_STATE_HOME": os.path.join(folder, "state")}  # its kept pools stay apart from the user's
        with mock.patch.dict(os.environ, state_folder), Stage(Path(folder)) as stage:
            for seed in seeds:
                try:
                    player = play(stage, seed)
                except Finding as finding:
                    endings["finding"] += 1
                    yield str(finding)
                    continue
                endings["told" if player.cuts else "same"] += 1
                actions.update(action.name for action in plans.draw(seed).actions)
    print(
        f"{endings.total()} sequences: {endings['same']} ended bit for bit as the undisturbed run, and "
        f"{endings['told']} as one that loses the loader's position where the user was told so. "
        f"They had {actions.total()} actions: {dict(actions.most_common())}"
    )
