"""The verdicts of `%dist_verify`, from measurements of made-up tensors, and how pieces are found in a whole."""

import json
import random

import pytest
import torch

from nbdist._diagnosis.verification.verdict import judge_verification
from nbdist._magics.verifying import read_line
from nbdist._protocol.report import Report
from nbdist._protocol.report_text import report_text
from nbdist._protocol.requests import Refusal
from nbdist._protocol.verification import Activation, Doubts, Gradient, Noise, Verification
from nbdist._training.verify.layouts import Part, likely_parts, part_by_lookup
from nbdist._training.verify.matching import module_names
from nbdist._training.verify.measuring import Piece, measure
from nbdist._views.report_html import report_html
from support import share_of, table

RIGHT, OTHER, ANOTHER = torch.randn(3, 20, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
FLOAT32 = (1e-7, 1e-6)
BFLOAT16 = (8e-3, 4e-2)


def measured(*of_ranks, reference=RIGHT, precision=FLOAT32):
    epsilon, noise = precision
    whole = (Part.whole(reference.shape),)
    pieces = [Piece(rank, whole, str(each.sum()), each.clone) for rank, each in enumerate(of_ranks)]
    return measure(reference, pieces, Noise(noise), epsilon, with_shifts=True)


def verdict(gradients, *activations, **more):
    listed = tuple(Gradient(name, measurement) for name, measurement in gradients.items())
    return judge_verification(Verification(2, listed, activations, **more))


SAME = measured(RIGHT, RIGHT)
TWICE = measured(2 * RIGHT, 2 * RIGHT)
PARTIAL = measured(RIGHT - OTHER, OTHER)
WRONG = measured(RIGHT + OTHER, RIGHT + ANOTHER)


def chain(values=(SAME,) * 3, gradients=(SAME,) * 3):
    """The model calls `a` and then `b`. The three tensors are `a`'s input, `b`'s input and the output."""
    first, second, third = zip(range(3), values, gradients, strict=True)
    roles = [("", False, first), ("a", False, first), ("a", True, second), ("b", False, second)]
    roles += [("b", True, third), ("", True, third)]
    return [Activation(module, is_output, *tensor) for module, is_output, tensor in roles]


@table(
    "gradients, activations, phase, name, factor, words",
    {
        "an output": ((WRONG, WRONG), chain((SAME, SAME, WRONG)), "forward", "b", None, "from the right inputs"),
        "not its consequences": ((WRONG, WRONG), chain((SAME, WRONG, WRONG)), "forward", "a", None, "off by"),
        "a partial output": (
            (WRONG, WRONG),
            chain((SAME, SAME, PARTIAL)),
            "forward",
            "b",
            None,
            "summed over ranks 0-1",
        ),
        "the loss": ((WRONG, WRONG), chain(gradients=(WRONG,) * 3), "loss", "", None, "losses do not add up"),
        "a partial gradient": (
            (WRONG, SAME),
            chain(gradients=(WRONG, PARTIAL, SAME)),
            "backward",
            "b",
            None,
            "all_reduce",
        ),
        "a change of scale": ((TWICE, SAME), chain(gradients=(TWICE, TWICE, SAME)), "backward", "b", 2, "taken twice"),
        "a rank's own scale": (
            (TWICE, TWICE),
            chain(gradients=(TWICE,) * 3),
            "gradient",
            "a.weight",
            2,
            "never divided",
        ),
        "a partial sum that is added up": (
            (SAME, PARTIAL),
            chain((SAME, PARTIAL, SAME)),
            "gradient",
            "b.weight",
            None,
            "summed",
        ),
        "NaN": ((SAME, measured(RIGHT, RIGHT * torch.nan)), (), "gradient", "b.weight", None, "NaN or inf on rank 1"),
        "gradients that are off on different ranks": (
            (measured(RIGHT + OTHER, RIGHT), WRONG),
            (),
            "gradient",
            "a.weight",
            None,
            "wrong, and by no constant factor. That of `a.weight` is off by",
        ),
        "no gradient": ((measured(0 * RIGHT), SAME), (), "gradient", "a.weight", 0, "missing or zero"),
    },
)
def test_the_cause_comes_first(gradients, activations, phase, name, factor, words):
    report = verdict(dict(zip(("a.weight", "b.weight"), gradients, strict=True)), *activations)
    cause = report.differences[0]
    assert (report.kind, cause.phase, cause.name) == ("differs", phase, name)
    assert cause.factor == (None if factor is None else pytest.approx(factor))
    assert words in report_text(report)
    assert Report.from_json(json.loads(json.dumps(report.to_json(), allow_nan=False))) == report


@table(
    "values, precision, agrees",
    {
        "a rounding": (RIGHT + 1e-6 * OTHER, FLOAT32, True),
        "a small error": (RIGHT + 1e-5 * OTHER, FLOAT32, False),
        "noise that is larger than 5%": (RIGHT + 0.08 * OTHER, BFLOAT16, True),
        "a factor of 5% that is smaller than the noise": (1.05 * RIGHT + 0.01 * OTHER, BFLOAT16, False),
    },
)
def test_the_tolerance_follows_the_noise(values, precision, agrees):
    assert (verdict({"w": measured(values, precision=precision)}).kind == "ok") == agrees


def test_a_gradient_of_nothing_but_rounding_is_held_against_a_typical_one():
    def beside_a_clear_one(values):
        return verdict({"w": SAME, "bias": measured(values, reference=1e-8 * OTHER, precision=(1e-7, 1.5))})

    assert "Of `bias` the gradient is zero or mostly rounding" in report_text(beside_a_clear_one(1e-7 * ANOTHER))
    assert beside_a_clear_one(1e-3 * ANOTHER).differences[0].name == "bias"


def test_nothing_is_called_equal_that_was_not_compared():
    assert "not all could be compared. So." in verdict({"w": SAME}, unmatched="So.").message
    assert "So." in verdict({"w": WRONG}, unmatched="So.").pool
    assert isinstance(verdict({"w": measured(OTHER, precision=(8e-3, 1.0))}), Refusal)


def test_a_doubt_is_told_only_where_it_could_explain_the_difference():
    assert "still scales by 2" in report_text(verdict({"w": TWICE}, doubts=Doubts(scales_by=2)))
    assert "still scales" not in report_text(verdict({"w": measured(3 * RIGHT)}, doubts=Doubts(scales_by=2)))


def test_like_layers_are_folded_around_the_cause():
    def rows(wrong):
        names = [f"h.{number}.{part}.weight" for number in range(12) for part in ("up", "down")]
        return [layer.name for layer in verdict({name: WRONG if name == wrong else SAME for name in names}).layers]

    assert rows(None) == ["h.0-11.up", "h.0-11.down"]
    assert rows("h.3.down.weight") == ["h.0-2", "h.3.up", "h.3.down", "h.4-11"]


def test_names_stay_text_in_html():
    html = report_html(verdict({"<img src=x>.weight": WRONG}))
    assert "<img" not in html and "&lt;img src=x&gt;" in html


SPLITS = {
    "blocks": lambda indices, count, index: indices.chunk(count)[index],
    "uneven blocks": lambda indices, count, index: indices.tensor_split(count + 3)[index],
    "in turn": lambda indices, count, index: indices[index::count],
    "fused": lambda indices, count, index: indices.view(3, count, -1)[:, index].flatten(),
    "zigzag": lambda indices, count, index: indices.view(2 * count, -1)[[index, -1 - index]].flatten(),
}


@pytest.mark.parametrize("seed", range(share_of(100)))
def test_a_scaled_and_noisy_piece_is_found_in_its_whole(seed):
    chance = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    whole = expected = torch.randn(24, 48, 5, generator=generator)
    for dimension in chance.sample((0, 1), chance.randint(1, 2)):
        count = chance.choice((2, 4))
        split = SPLITS[chance.choice(list(SPLITS))]
        indices = split(torch.arange(whole.shape[dimension]), count, chance.randrange(count))
        expected = expected.index_select(dimension, indices)
    (part,) = likely_parts(whole, 3 * expected + 0.1 * torch.randn(expected.shape, generator=generator))
    assert torch.equal(part.of(whole), expected)

    rebuilt = torch.zeros_like(whole)
    part.write(rebuilt, expected)
    assert torch.equal(part.of(rebuilt), expected) and rebuilt.count_nonzero() == part.elements


def test_rows_in_any_order_are_found_by_their_values():
    rows = [0, 1, 2, 3, 16, 18]  # as of queries, keys and values with fewer heads
    assert torch.equal(part_by_lookup(RIGHT, RIGHT[rows]).of(RIGHT), RIGHT[rows])
    assert part_by_lookup(RIGHT, OTHER[rows]) is None


def test_a_stage_that_counts_from_zero_gets_the_references_names():
    names = module_names({"0.mlp.up.weight": "h.6.mlp.up.weight"}, ["", "0", "0.mlp", "0.mlp.up", "0.mlp.act", "1"])
    assert names == {"0": "h.6", "0.mlp": "h.6.mlp", "0.mlp.up": "h.6.mlp.up", "0.mlp.act": "h.6.mlp.act"}


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("f(m, {'a': b})", ("f(m, {'a': b})", None)),
        ("f(m) --against g(p, w)", ("f(m)", "g(p, w)")),
        ("--against=g(p)", ("", "g(p)")),
        ("f(m) --against", ("f(m)", "")),
    ],
)
def test_the_line_is_split_at_against(line, parts):
    assert read_line(line) == parts
