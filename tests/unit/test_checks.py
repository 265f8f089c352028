"""The parts of the checks, and of the clues, that need no pool."""

import ast
import collections
import dataclasses
import json
import math

import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from nbdist._protocol.observations import CODES, Handling, Replica, Sample, Subject
from nbdist._rank.clues import source
from nbdist._training.checks import catalog
from nbdist._training.checks.base import Policy
from nbdist._training.checks.data.datasets import fingerprint_dataset
from nbdist._training.checks.data.same_data import sample_rows
from nbdist._training.checks.diverged.comparing import decode_replica
from nbdist._training.checks.naming import without_wrappers
from nbdist._training.checks.nan.probes import flaw_of, flaws_of, tensors_in
from nbdist._training.checks.statements import Loop, find_statement
from nbdist._training.checks.weights.measuring import choose_parameters, is_due, measure


def test_each_code_has_a_check_that_warns():
    assert {kind.code for kind in catalog.checks_for(Policy.WARN, ())} == set(CODES)


@pytest.mark.parametrize(
    ("policy", "kept", "names"),
    [
        (Policy.WARN, "nan", ["NanInWeightsCheck"]),
        (Policy.STOP, "nan", ["NanCheck", "NanInWeightsCheck"]),
        (Policy.STOP, "diverged", ["DivergenceCheck", "DriftCheck", "CopiesCheck"]),
        (Policy.STOP, "crossed", ["CrossedCheck"]),
        (Policy.STOP, None, []),
    ],
)
def test_which_checks_run(policy, kept, names):
    assert [kind.__name__ for kind in catalog.checks_for(policy, set(CODES) - {kept})] == names


@pytest.mark.parametrize(
    ("steps_per_second", "due"),
    [(None, [1, 2, 4, 8, 16]), (1000, [1, 2, 4, 8, 16]), (0.5, [1, 2, 4, 8, 12, 16, 20]), (0.01, list(range(1, 21)))],
)
def test_when_weights_are_sampled(steps_per_second, due):
    assert [step for step in range(1, 21) if is_due(step, steps_per_second)] == due


@pytest.mark.parametrize(
    ("tensor", "is_measured"),
    [
        (torch.ones(3), True),
        (torch.ones(3, dtype=torch.bfloat16), True),
        (torch.ones(0), False),
        (torch.ones(3, dtype=torch.int64), False),
        (torch.ones(3, device="meta"), False),
        (torch.ones(1).expand(3), False),
        (torch.ones(3).to_sparse(), False),
    ],
)
def test_which_parameters_are_measured(tensor, is_measured):
    assert bool(choose_parameters([("weight", tensor)])) == is_measured


def test_a_measurement_keeps_the_order_of_tensors_of_several_types():
    tensors = [torch.tensor([3.0]), torch.tensor([0, 0, 3, 4, 0], dtype=torch.float16), torch.tensor([-2.0])]
    assert measure(tensors).tolist() == [[3, 3, 3, 3, 3], [5, 0, 0, 3, 4], [2, -2, -2, -2, -2]]


@pytest.mark.parametrize("handling", [None, Handling("cell 1", unfrozen=("bias",), bypassed_steps=2)])
def test_a_replica_survives_the_store(handling):
    sample = Sample(3, (1.0,), (0.5, 0.25, 0.0, 2.0), (0.1,))
    replica = Replica("key/1", Subject("net", 7), (0, 1), ("bias",), 3, (sample,), handling)
    assert decode_replica(json.loads(json.dumps(replica, default=vars))) == replica


@pytest.mark.parametrize(
    ("tensor", "flaw"),
    [
        (torch.tensor([1.0, 2.0]), ""),
        (torch.tensor([3e38, 3e38]), ""),
        (torch.tensor([math.inf, math.nan]), "NaN"),
        (torch.tensor([math.inf, -math.inf]), "inf"),
        (torch.tensor([1, -math.inf], dtype=torch.float16), "-inf"),
        (torch.tensor([0, math.nan]).to_sparse(), "NaN"),
        (torch.ones(2, dtype=torch.int64), ""),
        (torch.ones(2, device="meta"), ""),
        (torch.ones(0), ""),
    ],
)
def test_the_worst_flaw_is_named(tensor, flaw):
    assert flaw_of(tensor) == flaw
    assert flaws_of([torch.ones(1), tensor]) == ["", flaw]


@dataclasses.dataclass
class Output:
    logits: torch.Tensor


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("value", "paths"),
    [
        (ONE, ["x"]),
        ((1, [ONE]), ["x[1][0]"]),
        ({"a": ONE, "b": None}, ["x['a']"]),
        (collections.UserDict(a=ONE), ["x['a']"]),
        (Output(ONE), ["x.logits"]),
        (torch.nn.Linear(1, 1), []),
    ],
)
def test_tensors_are_found_with_their_paths(value, paths):
    assert [path for path, _ in tensors_in(value, "x")] == paths


@pytest.mark.parametrize(
    ("path", "shown"), [("module._orig_mod.head.bias", "head.bias"), ("module", ""), ("my_module.0", "my_module.0")]
)
def test_wrappers_are_left_out_of_paths(path, shown):
    assert without_wrappers(path) == shown


def test_a_batch_gives_a_row_for_each_example():
    table = sample_rows([torch.tensor([[1, 2], [3, 4]]), torch.tensor(9.0)], rows=2)
    assert table.tolist() == [[1, 2, 3, 9, 9], [3, 4, 7, 9, 9]]


ROWS = torch.arange(40.0).view(20, 2)


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        (TensorDataset(ROWS), TensorDataset(ROWS.clone()), True),
        (TensorDataset(ROWS), TensorDataset(ROWS + 1), False),
        (Subset(TensorDataset(ROWS), range(10)), Subset(TensorDataset(ROWS), range(10)), True),
        (Subset(TensorDataset(ROWS), range(10)), Subset(TensorDataset(ROWS), range(10, 20)), False),
        (Subset(TensorDataset(ROWS), range(10)), Subset(TensorDataset(ROWS + 1), range(10)), False),
    ],
)
def test_datasets_are_compared_by_their_attributes(first, second, are_equal):
    assert (fingerprint_dataset(first, len(first)) == fingerprint_dataset(second, len(second))) == are_equal


@pytest.mark.parametrize("attributes", [{"folder": "images"}, {"items": [object()] * 20}])
def test_a_dataset_that_does_not_show_its_data_has_no_fingerprint(attributes):
    dataset = torch.utils.data.Dataset()
    vars(dataset).update(attributes)
    assert fingerprint_dataset(dataset, 20) == ""


@pytest.mark.parametrize(
    ("text", "loop", "branches"),
    [
        ("f(x)", Loop(), ()),
        ("for k, v in d.items():\n  f(v)", Loop(("k", "v")), ()),
        ("for k in d:\n  f(d[k])", Loop(("k",)), ()),
        ("for step in steps:\n  f(x)", Loop(), ()),
        ("for v in d.values():\n  f(v)", Loop(value_and_table=("v", "d")), ()),
        ("[f(d[k]) for k in d]", Loop(("k",)), ()),
        ("if a:\n  pass\nelse:\n  f(x)", Loop(), ((1, False),)),
        ("if a:\n  for k, v in d.items():\n    def g():\n      f(v)", Loop(), ()),
    ],
)
def test_a_statement_comes_with_its_loop_and_branches(text, loop, branches):
    lines = text.splitlines()
    assert find_statement(ast.parse(text), len(lines)) == (lines[-1].strip(), loop, branches)


@pytest.mark.parametrize(
    ("text", "detours", "is_in_loop"),
    [
        ("call()", [], False),
        ("if __name__ == '__main__':\n  call()", [], False),
        ("if a:\n  if b:\n    pass\n  else:\n    call()", [("branch", "if b: … else"), ("branch", "if a")], False),
        ("try:\n  call()\nexcept OSError:\n  pass", [("except", "except OSError")], False),
        ("try:\n  call()\nexcept OSError:\n  raise", [], False),
        ("for x in xs:\n  if x:\n    continue\n  call()", [("continue", "if x")], True),
        ("for x in xs:\n  call()\n  if x:\n    continue", [], True),
        ("for x in xs:\n  call()\n  if x:\n    break", [("break", "if x")], True),
        ("for x in xs:\n  try:\n    f()\n  except:\n    continue\n  call()", [("except", "except")], True),
        ("def f():\n  if a:\n    return\n  call()", [("return", "if a")], False),
        ("[call() for x in xs]", [], True),
    ],
)
def test_the_ways_past_a_call(tmp_path, text, detours, is_in_loop):
    file = tmp_path / "script.py"
    file.write_text(text)
    line = text[: text.index("call()")].count("\n") + 1
    route = source.route_through([(compile(text, str(file), "exec"), line)])
    assert [(detour.kind, detour.line.text) for detour in route.detours] == detours
    assert route.is_in_loop == is_in_loop
