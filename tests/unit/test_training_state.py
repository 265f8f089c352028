"""How a training is cut into parts, and that one rank's parts can be written over another's."""

import pickle

import pytest
import torch

from nbdist._protocol.training import BUFFERS, EXTRAS, FROZEN, OPTIMIZER, RATES, SCALE, SCHEDULE, WEIGHTS
from nbdist._training.models import shards
from nbdist._training.models.state import TrainingState
from nbdist._training.steps import Steps
from nbdist._training.values.fingerprint import fingerprint

MODEL = "model = torch.nn.Linear(2, 2)\n"
ADAM = "optimizer = torch.optim.Adam(model.parameters())\n"
SCHEDULER = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)\n"
OWN_OPTIMIZER = """
class Own(torch.optim.Optimizer):
    def step(self): pass
optimizer = Own(model.parameters(), {})
optimizer.momentum = torch.zeros(1)
"""


def trainings_after(code):
    namespace = {"torch": torch}
    exec(code, namespace)
    state = TrainingState(namespace, Steps())
    assert state.unchecked == []
    return state.trainings


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("activation = torch.nn.ReLU()", {}),
        (MODEL + "model.bias.requires_grad = False", {"model": [WEIGHTS, FROZEN]}),
        ("model = torch.nn.BatchNorm1d(2)", {"model": [WEIGHTS, BUFFERS]}),
        (MODEL + "other = torch.nn.Linear(1, 1)", {"model": [WEIGHTS], "other": [WEIGHTS]}),
        (MODEL + ADAM + SCHEDULER, {"model": [WEIGHTS, OPTIMIZER, RATES, SCHEDULE]}),
        (MODEL + OWN_OPTIMIZER, {"model": [WEIGHTS, OPTIMIZER, EXTRAS, RATES]}),
        (
            "optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)])",
            {"optimizer": [WEIGHTS, OPTIMIZER, RATES]},
        ),
        ("scaler = torch.amp.GradScaler('cpu')", {"scaler": [SCALE]}),
        ("scaler = torch.amp.GradScaler('cpu', enabled=False)", {}),
    ],
)
def test_the_parts_of_a_training(code, expected):
    assert {each.name: [part.key.kind for part in each.parts] for each in trainings_after(code)} == expected


@pytest.mark.parametrize(
    ("code", "may_be_sharded"),
    [(ADAM, False), ("optimizer = torch.optim.Adam([model.bias])", True), (OWN_OPTIMIZER, True)],
)
def test_only_a_stock_optimizer_with_all_parameters_is_taken_for_a_replica(code, may_be_sharded):
    (training,) = trainings_after(MODEL + code)
    assert [part.may_be_sharded for part in training.parts if part.key.kind == OPTIMIZER] == [may_be_sharded]


@pytest.mark.parametrize("steps_of_target", [0, 1])
def test_writing_each_part_makes_a_training_equal_to_another(steps_of_target):
    loop = "for _ in range({}): model(torch.ones(2)).sum().backward(); optimizer.step(); scheduler.step()"
    (source,) = trainings_after(MODEL + ADAM + SCHEDULER + loop.format(2))
    (target,) = trainings_after(MODEL + ADAM + SCHEDULER + loop.format(steps_of_target))
    for theirs, ours in zip(source.parts, target.parts, strict=True):
        assert fingerprint(ours.read()) != fingerprint(theirs.read())
        ours.write(pickle.loads(pickle.dumps(theirs.read())))
        assert fingerprint(ours.read()) == fingerprint(theirs.read())


@pytest.mark.parametrize(("length", "count"), [(8, 2), (7, 3), (2, 4), (0, 2)])
def test_indices_are_split_as_torch_splits_the_data(length, count):
    expected = [chunk.tolist() for chunk in torch.arange(length).chunk(count)]
    expected += [[]] * (count - len(expected))
    runs = [shards._chunk(((0, length),), count, index) for index in range(count)]
    assert [[n for start, stop in each for n in range(start, stop)] for each in runs] == expected
