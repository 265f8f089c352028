"""The calls that a peek may make in a job that can only be looked at."""

import io
import math
import os

import numpy
import pytest
import torch

from nbdist._errors import OptionError
from nbdist._process.scope import Expression
from nbdist._training.looks.reading_only import limit_calls


class Model(torch.nn.Linear):
    def buffers(self):
        raise AssertionError("the user's own code has run")


def evaluate(text):
    variables = {"torch": torch, "math": math, "os": os, "model": Model(2, 2), "t": torch.ones(4)}
    variables |= {"log": io.StringIO(), "array": numpy.ones(2), "seen": {"a": 1}}
    expression = Expression(text)
    limit_calls(expression, variables)
    return eval(expression.code, variables)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("t.norm().item(), torch.norm(t).tolist(), float(torch.stack([t]).mean())", (2, 2, 1)),
        ("sum(p.numel() for p in model.parameters()), list(model.state_dict())", (6, ["weight", "bias"])),
        ("math.exp(0), array.sum(), seen.get('a'), max(seen.items(), key=lambda item: len(item))", (1, 2, 1, ("a", 1))),
    ],
)
def test_what_only_reads_is_called(text, value):
    assert evaluate(text) == value


@pytest.mark.parametrize(
    "text",
    [
        *("os.getpid()", "log.close()", "open(os.devnull)", "eval('1')", "list(map(len, []))", "model(t[:2])"),
        *("model.buffers()", "model.zero_grad()", "t.resize_(0)", "t.numpy()", "model.weight.register_hook(len)"),
        *("torch.save(t, log)", "torch.set_num_threads(1)", "torch.manual_seed(0)", "array.resize(1)"),
        "max([1], key=lambda _: log.close())",
    ],
)
def test_any_other_call_is_refused(text):
    with pytest.raises(OptionError, match="might change or end the job"):
        evaluate(text)
