"""What a user does in one sequence, drawn from a seed."""

import dataclasses
import random

from support.sequences.workloads import STEPS_IN_AN_EPOCH, WORKLOADS

PLACES = ("forward", "update", "books")
"""Where a step can be held: before the forward pass, before the optimizer's step, and before the bookkeeping."""

_SHARE_WITH_NEW_PROCESSES = 0.08

# For each phase, the actions that a user may take: their weights, and the phase that they lead to.
_LOOKS = {"peek": 3, "pull": 1, "diff": 1, "view": 1}
_ACTIONS = {
    "running": {
        **{look: (weight, "running") for look, weight in _LOOKS.items()},
        "train": (3, "running"),
        "pause": (6, "paused"),
        "finish": (3, "idle"),
        "stop": (1, "stopped"),
        "kill": (4, "broken"),
        "run_all": (2, "running"),
        "next_day": (2, "running"),
    },
    "paused": {
        **{look: (weight / 2, "paused") for look, weight in _LOOKS.items()},
        "evaluate": (8, "paused"),
        "save": (5, "paused"),
        "resume": (6, "running"),
        "kill": (2, "broken"),
        "run_all": (2, "paused"),
        "next_day": (1, "running"),
    },
    "idle": {
        **{look: (weight / 2, "idle") for look, weight in _LOOKS.items()},
        "train": (3, "running"),
        "save": (3, "idle"),
        "restore": (1, "idle"),
        "rebuild": (1, "idle"),
        "kill": (3, "broken"),
        "run_all": (2, "idle"),
        "run_all_anyway": (1, "running"),
        "next_day": (2, "running"),
    },
    "stopped": {"restore": (4, "idle"), "rebuild": (1, "idle"), "run_all": (1, "stopped")},
    "broken": {
        "recover": (10, "recovered"),
        "run_all": (2, "broken"),
        "next_day": (1, "running"),
    },
    "recovered": {"rebuild": (4, "idle"), "go_on": (4, "idle"), "kill": (1, "broken"), "run_all": (1, "recovered")},
}
_WAY_TO_THE_END = {"paused": "resume", "idle": "train", "stopped": "restore", "broken": "recover", "recovered": "go_on"}
_OF_EITHER_CLIENT = {*_LOOKS, "pause", "evaluate", "save", "resume", "stop", "recover", "restore"}


@dataclasses.dataclass(frozen=True)
class Action:
    name: str
    """A method of `Player`."""
    arguments: tuple = ()
    by_second_client: bool = False

    def __str__(self):
        call = f"{self.name}({', '.join(map(repr, self.arguments))})"
        return f"{call} by the second client" if self.by_second_client else call


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    workload: str
    save_every: int
    watch: str | None
    new_processes: bool
    """Whether the kernel and the pool really end. Otherwise nbdist is imported anew, and the ranks are replaced."""
    actions: tuple[Action, ...]

    def __str__(self):
        settings = [repr(self.workload), f"--save-every {self.save_every}"]
        if self.watch:
            settings.append(f"--watch {self.watch}")
        if self.new_processes:
            settings.append("new kernels and pools")
        return f"sequence {self.seed} ({', '.join(settings)})"


def draw(seed):
    chance = random.Random(seed)
    workload = chance.choice(list(WORKLOADS))
    save_every = chance.choice([1, 2, STEPS_IN_AN_EPOCH, STEPS_IN_AN_EPOCH, 2 * STEPS_IN_AN_EPOCH])
    watch = chance.choice([None, "loss", "loss_of(model.module,held_out)", "loss_of(model.module,jitter(held_out))"])
    new_processes = chance.random() < _SHARE_WITH_NEW_PROCESSES
    has_second_client = chance.random() < 0.5
    actions = []

    def add(name, phase):
        by_second_client = has_second_client and name in _OF_EITHER_CLIENT and chance.random() < 0.5
        actions.append(Action(name, _arguments(name, phase, WORKLOADS[workload], chance), by_second_client))
        return _ACTIONS[phase][name][1]

    actions.append(Action("first_day", _arguments("train", "idle", WORKLOADS[workload], chance)))
    phase = "running"
    for _ in range(chance.randint(4, 9)):
        weights = [weight for weight, _ in _ACTIONS[phase].values()]
        phase = add(chance.choices(list(_ACTIONS[phase]), weights)[0], phase)
    while phase != "running":
        phase = add(_WAY_TO_THE_END[phase], phase)
    add("finish", phase)
    return Plan(seed, workload, save_every, watch, new_processes, tuple(actions))


def _arguments(name, phase, workload, chance):
    if name == "run_all":
        return (chance.randint(1, 2) if phase in ("running", "paused") else 1,)
    if name in ("train", "next_day", "run_all_anyway"):
        return (chance.randint(1, 5), chance.choice(PLACES))
    if name == "kill":
        return (chance.randrange(workload.ranks),)
    if name == "peek":
        expressions = ["step", "loss_of(model.module, held_out)", "jitter(held_out)", "torch.rand(1)"]
        if workload.loader:
            expressions.append("next(iter(loader))")
        return (chance.choice(expressions),)
    if name in ("pull", "diff"):
        return (chance.choice(workload.names),)
    if name == "view":
        return (chance.choice(["status", "stacks", "timeline", "show"]),)
    if name == "evaluate":
        return (chance.choice(["held out", "backward", "loader" if workload.loader else "draws"]),)
    if name == "save":
        return (chance.choice(["all", "all", "all", "snapshot", "step only"]),)
    if name == "restore":
        return (chance.choice(["folder", "bare"]),)
    if name == "rebuild":
        return (chance.choice(["restore", "restore", "save first"]),)
    return ()
