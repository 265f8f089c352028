"""The keys and checksums that a save stores, which must stay as they are."""

import collections

import pytest
import torch

from nbdist._torch.state_dicts import unwrapped_keys
from nbdist._training.saves.slots import tensors_by_key
from nbdist._training.saves.writing import checksum_of_tensor

ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("tensor", "checksum"),
    [
        (torch.arange(6.0).reshape(2, 3), "b019085f575d5765c1befb01daed2d6d"),
        (torch.arange(6.0).reshape(2, 3).t(), "3b99bdc27799358d46d08e9015067e13"),
        (torch.tensor(3), "59969d1789d6c50a8304f458345a8565"),
        (torch.empty(0, 2), "17572dff286dd0091fb02de647ff71f2"),
        (torch.tensor([True, False]), "5d04f1c1108fd6dfad47666f2b45d8a2"),
        (torch.arange(4).bfloat16(), "6f21e1b3d7aa8f900a9bb932d78e2a6b"),
        (torch.tensor([1 + 2j]).conj(), "975fa2758e8b6d6e7602c22e463b6a32"),
        (torch.ones(5_000_000, dtype=torch.uint8), "8e3a1956c00ade495317ff1dcf86c34a"),
        (torch.ones(4, 4)[:1, 1], "1738bba4406ef4fb7686e4d3ff2ad306"),
    ],
)
def test_the_checksum_of_a_tensor(tensor, checksum):
    assert checksum_of_tensor(tensor) == checksum


@pytest.mark.parametrize(
    ("state", "keys"),
    [
        (ONE, ["x"]),
        ({"state": {0: {"step": ONE, "lr": 0.1}}}, ["x.state.0.step"]),
        ([1, (ONE, ONE)], ["x.1.0", "x.1.1"]),
        (collections.namedtuple("Pair", "a b")(1, ONE), ["x.1"]),
        (collections.deque([ONE]), []),
    ],
)
def test_the_keys_of_a_values_tensors(state, keys):
    assert [key for key, _ in tensors_by_key("x", state)] == keys


@pytest.mark.parametrize(
    ("keys", "stored"),
    [
        (["module.0.weight", "_orig_mod.module.bias"], ["0.weight", "bias"]),
        (["_forward_module.a._checkpoint_wrapped_module.b"], ["a._checkpoint_wrapped_module.b"]),
        (["module.weight", "weight"], ["module.weight", "weight"]),
    ],
)
def test_a_models_keys_are_stored_without_its_wrappers(keys, stored):
    assert unwrapped_keys(keys) == stored
