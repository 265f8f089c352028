"""The names that an expression reads, and the variables that it sees."""

import sys

import pytest

from nbdist._errors import OptionError
from nbdist._process import scope

CELL = """
def inner(step):
    return look(sys._getframe())
def outer(step, model):
    return inner(step + 1)
found = outer(1, "the function's")
"""


@pytest.mark.parametrize(
    ("text", "names", "own_names", "assigns"),
    [
        (" loss ", {"loss"}, set(), False),
        ("model.weight[step]", {"model", "step"}, set(), False),
        ("(lambda x: x + bias)(1)", {"bias"}, {"x"}, False),
        ("(best := loss)", {"loss"}, {"best"}, True),
    ],
)
def test_the_names_of_an_expression(text, names, own_names, assigns):
    expression = scope.Expression(text)
    assert (expression.names, expression.own_names, expression.assigns) == (names, own_names, assigns)


@pytest.mark.parametrize(
    ("name", "variables", "function"),
    [
        ("step", {"step": 2}, "inner"),
        ("model", {"model": "the function's"}, "outer"),
        ("rate", {"rate": 0.1}, ""),
        ("nothing", {}, ""),
    ],
)
def test_an_inner_variable_hides_an_outer_one(name, variables, function):
    namespace = {"sys": sys, "step": 0, "model": "the notebook's", "rate": 0.1}
    namespace["look"] = lambda frame: scope.scope_and_function(frame, namespace, {name})
    exec(compile(CELL, "<In[1] #1>", "exec"), namespace)
    assert namespace["found"] == (variables, function)


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (NameError("name 'x' is not defined", name="x"), "`x` is not defined"),
        (OptionError("it would communicate."), "it would communicate"),
        (KeyError("loss"), "KeyError: 'loss'"),
        (OptionError("x" * 600), "x" * 500),
    ],
)
def test_how_an_error_is_described(error, text):
    assert scope.describe_error(error) == text
