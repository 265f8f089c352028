"""What the members of a group compare, from the arguments of c10d's operators."""

import pytest
import torch

from nbdist._guard.signatures import digest, memory_order
from nbdist._torch import c10d_operators

PLAIN = torch.ones(2, 3)
TRANSPOSED = torch.ones(3, 2).t()
WITH_GAPS = torch.ones(2, 6)[:, ::2]


def ones(*sizes):
    return [torch.ones(size) for size in sizes]


def test_a_digest_is_the_same_in_every_process_and_fits_a_signed_word():
    assert digest(("all_reduce", 4)) == 7770905680175926276 < 2**63


@pytest.mark.parametrize(
    ("tensors", "separately", "order"),
    [
        ([], False, ()),
        ([PLAIN, PLAIN], False, ()),
        ([PLAIN.to_sparse()], False, ()),
        ([TRANSPOSED, TRANSPOSED], False, (1, 0)),
        ([torch.ones(3, 1, 2).permute(2, 1, 0)], False, (2, 0)),
        ([PLAIN, PLAIN], True, ()),
        ([PLAIN, TRANSPOSED], True, (-1, 1, 0, -1)),
    ],
)
def test_the_order_in_memory(tensors, separately, order):
    assert memory_order("broadcast", tensors, separately) == order


@pytest.mark.parametrize("tensors", [[WITH_GAPS], [PLAIN, TRANSPOSED], [torch.ones(1).expand(4)]])
def test_what_gloo_would_scramble_is_refused(tensors):
    with pytest.raises(ValueError, match="broadcast was given a tensor that is not contiguous"):
        memory_order("broadcast", tensors)


@pytest.mark.parametrize(
    ("name", "arguments", "compared", "written", "raw"),
    [
        ("allreduce_", (ones(3), None), [3], [3], [3]),
        ("allgather_", ([ones(2, 2)], ones(2)), [2], [2, 2], []),
        ("allgather_", ([ones(2, 5)], ones(2)), [2, 5], [2, 5], []),
        ("_allgather_base_", tuple(ones(4, 2)), [2], [4], []),
        ("reduce_scatter_", (ones(2), [ones(2, 3)]), [2, 3], [2], [2, 2, 3]),
        ("_reduce_scatter_base_", tuple(ones(2, 4)), [4], [2], [4]),
        ("gather_", ([], ones(2)), [2], [], []),
        ("scatter_", (ones(2), []), [2], [2], [2]),
        ("scatter_", (ones(2), [ones(2, 2)]), [2], [2], [2, 2, 2]),
        ("alltoall_", (ones(1, 2), ones(3, 4)), [3], [1, 2], []),
        ("alltoall_base_", tuple(ones(4, 6)), [6], [4], [4, 6]),
        ("send", (ones(3), None), [3], [], []),
        ("barrier", (torch.ones(1), None), [], [], []),
    ],
)
def test_the_tensors_of_each_kind(name, arguments, compared, written, raw):
    kind = c10d_operators.KINDS[name]
    found = [[tensor.numel() for tensor in pick(arguments)] for pick in (kind.compared, kind.written, kind.raw)]
    assert found == [compared, written, raw]


@pytest.mark.parametrize(
    ("name", "arguments", "is_malformed"),
    [
        ("send", ([PLAIN], None), False),
        ("recv_", ([TRANSPOSED], None), True),
        ("allgather_", ([ones(3, 3)], ones(3)), False),
        ("allgather_", ([ones(3)], ones(3)), True),
        ("allgather_", ([ones(3, 4)], ones(3)), True),
        ("gather_", ([], ones(3)), False),
        ("scatter_", (ones(3), []), False),
        ("reduce_scatter_", (ones(3), [ones(3, 3, 3)]), True),
        ("_allgather_base_", ones(6, 3), False),
        ("_allgather_base_", ones(5, 3), True),
        ("_reduce_scatter_base_", ones(3, 6), False),
        ("_reduce_scatter_base_", ones(6, 3), True),
        ("allreduce_", (ones(3), None), False),
    ],
)
def test_calls_that_gloo_rejects_in_a_group_of_two(name, arguments, is_malformed):
    assert c10d_operators.is_malformed(name, arguments, 2) == is_malformed


@pytest.mark.parametrize(
    ("name", "arguments", "sent", "expected"),
    [
        ("alltoall_", (ones(1, 2), ones(3, 4)), (3, 4), (1, 2)),
        ("alltoall_base_", (*ones(4, 6), None, [], []), (3, 3), (2, 2)),
        ("alltoall_base_", (*ones((4, 5), (3, 5)), None, [1, 3], [3, 0]), (15, 0), (5, 15)),
    ],
)
def test_what_an_all_to_all_transfers(name, arguments, sent, expected):
    assert c10d_operators.transfers(name, arguments, 2) == (sent, expected)
