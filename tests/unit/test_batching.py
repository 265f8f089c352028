"""How tensors are grouped for a save, and buffers for a recovery."""

import collections

import numpy
import pytest
import torch

from nbdist._training.recovery import sending
from nbdist._training.saves.storing import batches_of
from nbdist._transport import values

MB = 1 << 20


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [
        ([], []),
        ([4, 0, 4], [3]),
        ([200 * MB, 4, 4], [1, 2]),
        ([40 * MB] * 5, [2, 2, 1]),
        ([0] * 1000, [512, 488]),
        ([100 * MB] * 160, [10] * 16),
    ],
)
def test_a_save_has_few_batches_with_every_key_in_order(sizes, lengths):
    by_key = {str(index): size for index, size in enumerate(sizes)}
    batches = list(batches_of(by_key))
    assert [len(batch) for batch in batches] == lengths
    assert [key for batch in batches for key in batch] == list(by_key)


@pytest.mark.parametrize(
    ("sizes", "places"),
    [
        ([], []),
        ([3, 0, 65, 1], [[(0, 3), (64, 64), (64, 129), (192, 193)]]),
        ([1, 17 * MB, 0, 1], [[(0, 1)], [(0, 17 * MB)], [(0, 0), (0, 1)]]),
        ([8 * MB] * 3, [[(0, 8 * MB), (8 * MB, 16 * MB)], [(0, 8 * MB)]]),
    ],
)
def test_buffers_are_aligned_in_bundles_and_a_large_one_travels_alone(sizes, places):
    assert [[(each.start, each.stop) for each in bundle.places] for bundle in sending.bundles_of(sizes)] == places


def test_values_arrive_whole_through_bundles(monkeypatch):
    wire = collections.deque()
    monkeypatch.setattr(sending.dist, "get_backend_config", lambda: "cpu:gloo")
    monkeypatch.setattr(sending.dist, "send", lambda tensor, target: wire.append(tensor.clone()))
    monkeypatch.setattr(sending.dist, "recv", lambda tensor, source: tensor.copy_(wire.popleft()))
    monkeypatch.setattr(sending, "send_object", lambda value, target: wire.append(value))
    monkeypatch.setattr(sending, "receive_object", lambda source: wire.popleft())
    tensors = [torch.randn(size) for size in (3, 0, 5 * MB, 1, MB, 100_001, 3 * MB)]
    fixed = numpy.arange(100_000)
    fixed.flags.writeable = False

    sending.send(values.dump({"tensors": tensors, "fixed": fixed}, {}), 1)
    arrived = values.load(sending.receive(0), {}, "cpu")

    assert not wire
    assert all(torch.equal(ours, theirs) for ours, theirs in zip(tensors, arrived["tensors"], strict=True))
    assert numpy.array_equal(arrived["fixed"], fixed)
