"""The checker of exercises, on real ranks. test_course.py has it judge the course's own."""

import re
from pathlib import Path

import pytest

import nbdist
from support import table

SET_UP = """
import random
from nbdist.exercises import check_exercise
def cases(telling):
    yield [torch.tensor([float(each == telling), random.random()]) for each in range(world_size)]
def total(tensor):
    dist.all_reduce(tensor)
    return tensor
"""


@pytest.fixture
def session(warm_pool):
    session = warm_pool(3)
    session.run(SET_UP)
    return session


def test_only_one_rank_speaks_and_the_generator_is_left_alone(session):
    result = session.run("before = torch.get_rng_state()\ncheck_exercise(total, cases, sum)")
    assert [result.stdout[rank] for rank in range(3)] == ["Correct. Every rank was right in all 3 trials.\n", "", ""]
    assert session.pull("torch.equal(before, torch.get_rng_state())") == [True] * 3


@table(
    ("arguments", "words"),
    {
        "one rank, in the last trial": (
            "lambda x: x + (rank == 2) * x[0], cases, lambda inputs: inputs[rank]",
            "Trial 3 of 3 went wrong.\nOn rank 2,",
        ),
        "overwriting the input": ("lambda x: x.zero_(), cases, lambda inputs: inputs[rank]", "Trial 1 of 3"),
        "a right result from a spoilt input": ("total, cases, sum, keep_inputs=True", "has changed its input"),
        "a barrier in place of a wait": (
            "lambda x: (dist.all_reduce(x, async_op=True), dist.barrier(), x)[-1], cases, sum",
            "began 1 all_reduce without blocking, and waited for none",
        ),
        "waiting twice for the last of two": (
            "lambda x: (dist.all_reduce(x, async_op=True), last := dist.barrier(async_op=True),"
            " last.wait(), last.wait(), x)[-1], cases, sum",
            "began 1 all_reduce and 1 barrier without blocking, and waited for 1",
        ),
        "a batch's handles do not pay for another": (
            "lambda x: [each.wait() for each in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, (rank + 1) % 3),"
            " dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 3)])] and dist.barrier(async_op=True), cases, sum",
            "and 1 barrier without blocking, and waited for 2",
        ),
        "too large an output": (
            "lambda x: dist.all_gather_into_tensor(torch.empty(6), x), cases, lambda _: None, max_numbers=5",
            "its all_gather held 6 numbers.",
        ),
        "a variant of an operation counts as it": (
            "lambda x: dist.all_gather_into_tensor(torch.empty(6), x), cases, lambda _: None, max_calls={'send': 1}",
            "it took 1 all_gather.",
        ),
    },
)
def test_a_wrong_answer(session, arguments, words):
    assert words in session.run(f"check_exercise({arguments})").stdout[0]


@pytest.mark.parametrize(
    "body",
    [
        "dist.all_reduce(x, async_op=True).wait()",
        "dist.all_reduce(x, async_op=True).get_future().wait()",
        "work = dist.all_reduce(x, async_op=True)\n    while not work.is_completed(): pass",
        "x = torch.distributed._functional_collectives.all_reduce(x, 'sum', dist.group.WORLD) + 0",
        "x = total(x); work = dist.isend(x.clone(), (rank + 1) % 3); dist.recv(x, (rank - 1) % 3); work.wait()",
    ],
)
def test_each_way_to_wait_is_right(session, body):
    session.run(f"import torch.distributed._functional_collectives\ndef answer(x):\n    {body}\n    return x")
    assert session.run("check_exercise(answer, cases, sum)").stdout[0].startswith("Correct")


def test_ranks_cannot_agree_on_a_draw_without_communicating(session):
    session.run("drawn = []\ncheck_exercise(lambda _: drawn.append(torch.rand(()).item()), cases, lambda _: None)")
    assert len({number for drawn in session.pull("drawn") for number in drawn}) == 9


def test_an_answer_that_hangs_gets_a_report_and_the_next_is_checked(session):
    with pytest.raises(nbdist.HangError, match="in total"):
        session.run("check_exercise(lambda x: total(x) if rank else x, cases, sum, max_calls={'all_reduce': 1})")
    assert "Correct" in session.run("check_exercise(total, cases, sum, max_calls={'all_reduce': 1})").stdout[0]


@table(
    ("arguments", "words"),
    {
        "no cases": ("total, lambda _: [], sum", "cases yielded nothing"),
        "cases without a yield": ("total, lambda _: None, sum", "returned None. It must `yield`"),
        "too few inputs": ("total, lambda _: [[1, 2]], sum", "one input for each of the 3 ranks"),
        "a misspelt operation": ("total, cases, sum, max_calls={'allreduce': 1}", "cannot count 'allreduce'"),
    },
)
def test_a_teachers_mistake(session, arguments, words):
    with pytest.raises(nbdist.RankError, match=words):
        session.run(f"check_exercise({arguments})")


def test_without_the_guard_there_is_no_verdict(pool):
    with pytest.raises(nbdist.RankError, match="--no-guard"):
        pool(2, guard=False).run(f"{SET_UP}check_exercise(total, cases, sum)")


@pytest.mark.parametrize("destination", range(3))
def test_a_reduce_gives_its_result_only_to_its_destination(session, destination):
    answer = f"lambda x: (dist.reduce(x, {destination}), x)[1]"
    expected = f"lambda inputs: sum(inputs) if rank == {destination} else inputs[rank]"
    assert "Correct" in session.run(f"check_exercise({answer}, cases, {expected})").stdout[0]


def test_the_manuals_example(session):
    manual = (Path(__file__).parents[2] / "docs/workshops.md").read_text()
    example, output = re.search(
        r"%%distributed\n(from nbdist.exercises .*?)```\n```\n(.*?)```", manual, re.DOTALL
    ).groups()
    assert session.run(example).stdout[0] == output.replace("[0] ", "")
