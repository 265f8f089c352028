"""How the lines of magics are read, where a cell goes, and what the client checks before a rank sees it."""

import argparse
from types import SimpleNamespace

import pytest

from nbdist import OptionError
from nbdist._client import expressions
from nbdist._client.scripts import describe_script
from nbdist._launch.options import Options
from nbdist._magics import parsing, routing
from nbdist._magics.assistance import expression_in_a_magic
from nbdist._magics.expressions import assignments, has_assignment, split_off_ranks, with_commas
from nbdist._protocol.observations import CODES


@pytest.mark.parametrize(
    ("line", "wanted", "ranks"),
    [
        ("tail=losses[-3:] -r 0", {"tail": "losses[-3:]"}, "0"),
        ("-r 0 1 a b=f(x, k=1), c = d == e", {"a": "a", "b": "f(x, k=1)", "c": "d == e"}, "0 1"),
        (
            "s={k: v for k, v in d['a b=c'].items()} --ranks [0, 2]",
            {"s": "{k: v for k, v in d['a b=c'].items()}"},
            "[0, 2]",
        ),
        ("gap=x -r", {"gap": "x -r"}, None),
    ],
)
def test_a_pull_line_is_split_into_names_expressions_and_ranks(line, wanted, ranks):
    text, found = split_off_ranks(line)
    assert ({name: value.strip() for name, value in assignments(text).items()}, found) == (wanted, ranks)


@pytest.mark.parametrize(
    ("line", "expression", "ranks"),
    [("-r 0 1 + x", "1 + x", "0"), ("x --ranks='0-1'  # both", "x", "0-1"), ("a -rate", "a -rate", None)],
)
def test_ranks_are_told_from_the_expression(line, expression, ranks):
    assert split_off_ranks(line) == (expression, ranks)


@pytest.mark.parametrize(
    ("line", "assigns"),
    [("a=b", True), ("x y = z", True), ("a == b", False), ("a --ranks=0", False), ("a # b=c", False)],
)
def test_an_assignment_is_told_from_its_look_alikes(line, assigns):
    assert has_assignment(line) == assigns


@pytest.mark.parametrize(
    ("line", "expression"),
    [
        ("model optimizer", "model, optimizer"),
        (
            "a, b c.d[0]  f(x, y) {k: v for k, v in z} # why not",
            "a, b, c.d[0], f(x, y), {k: v for k, v in z} # why not",
        ),
        ("a if b else c d", "a if b else c, d"),
        ("a - b", "a - b"),
        ("a not in b", "a not in b"),
        ("a if b", "a if b"),
        ("f(a b)", "f(a b)"),
    ],
)
def test_spaces_part_values_only_where_they_are_no_python(line, expression):
    assert with_commas(line) == expression


@pytest.mark.parametrize(
    ("typed", "word"),
    [
        *((f"%dist_{name} a mo", "mo") for name in ("pull", "peek", "diff", "show", "save", "restore", "recover")),
        ("%dist_verify f(a) --against g(mo", "g(mo"),
        ("%dist_pull ", ""),
        ("%dist_pull -r 0 ", ""),
        ("%dist_push --from-rank 0 mo", "mo"),
        ("%%rank 0 --watch=lo", "lo"),
        ("%dist_run --watch 'a + lo", "a + lo"),
        ("%dist_pull", None),
        ("%dist_pull --ra", None),
        ("%dist_pull a # wh", None),
        ("%dist_push mo", None),
        ("%dist_save model --to check", None),
        ("%dist_run --watch 'a + b' tra", None),
        ("%dist_diff a\nmo", None),
    ],
)
def test_where_a_magic_takes_the_ranks_names(typed, word):
    start = expression_in_a_magic(typed, len(typed))
    assert (None if start is None else typed[start:]) == word


@pytest.fixture
def parser():
    parser = argparse.ArgumentParser(prog="%magic")
    parser.add_argument("-n")
    parser.add_argument("--show")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--slurm", nargs="?")
    return parser


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--show 'a b'  # don't", ["--show", "a b"]),
        ("--show a#b", ["--show", "a#b"]),
        ("--slurm '-n 2'", ["--slurm=-n 2"]),
        ("--slurm -N2", ["--slurm=-N2"]),
        ("--slurm -n 2", ["--slurm", "-n", "2"]),
    ],
)
def test_options_are_split_as_by_a_shell(parser, line, words):
    assert parsing.split_options(line, parser) == words


@pytest.mark.parametrize(
    ("ours", "command"),
    [
        ([], ["job.py", "--s", "1"]),
        (["-n", "2", "--check"], ["job.py", "-n", "3"]),
        (["--sh", "0"], ["job.py"]),
        (["--show=0"], ["job.py"]),
        (["--slurm"], ["job.py"]),
        (["--slurm", "-N 2", "-n", "2"], ["job.py"]),
        (["-n", "2"], []),
    ],
)
def test_a_scripts_own_options_are_left_to_it(parser, ours, command):
    assert parsing.split_command([*ours, *command], parser) == (ours, command)


@pytest.fixture
def route(monkeypatch):
    monkeypatch.setattr(routing.environment_sync, "before_cell", lambda session: None)

    def route(cell, auto):
        notebook = SimpleNamespace(auto=auto, session=object(), shell=object())
        return "".join(routing.Router(notebook)(cell.splitlines(keepends=True)))

    return route


@pytest.mark.parametrize(
    ("cell", "on_ranks"),
    [
        ("x = 1", True),
        ("!ls\nx = 1", True),
        ("%time x = 1", True),
        ("%%time\nx = 1", True),
        ("# nothing", False),
        ("!wget data\n%pip install it", False),
        ("x = 1\n%dist_push x", False),
        ("x = %dist_pull x", False),
        ("%%bash\nls", False),
        ("%%time\n%%rank 0\nx = 1", False),
        ("exit()", False),
    ],
)
def test_auto_mode_sends_python_to_the_ranks_and_nothing_else(route, cell, on_ranks):
    assert route(cell, auto=True) == (f"%%distributed\n{cell}" if on_ranks else cell)
    assert route(cell, auto=False) == cell


@pytest.mark.parametrize(
    ("cell", "routed"),
    [
        ("%%rank[0]\nx", "%%rank [0]\nx"),
        ("# note\n\n%%distributed\nx", "%%distributed \nx"),
        ("# note\n%%local\nx", "\n\nx"),
        ("%%local\n%%time\nx", "%%time\nx"),
        ("%%ranking\nx", "%%ranking\nx"),
    ],
)
def test_a_header_is_put_where_ipython_reads_it(route, cell, routed):
    assert route(cell, auto=True) == routed


@pytest.mark.parametrize(
    ("read", "given", "result"),
    [
        (expressions.watched, "f(a, b)", ("f(a, b)",)),
        (expressions.watched, ["a", "b", "a"], ("a", "b")),
        (expressions.ignored, "nan, crossed", ("nan", "crossed")),
        (expressions.ignored, ["nan", "all"], (*CODES, "slow")),
        (expressions.ignored, [], ()),
    ],
)
def test_a_cells_options_take_one_value_or_several(read, given, result):
    assert read(given) == result


def script(target, is_module=False):
    return describe_script(target, [1], is_module, Options())


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda: expressions.watched("x = 1"), "not an expression"),
        (lambda: expressions.watched(map(str, range(99))), "at most"),
        (lambda: expressions.ignored("diverge"), "The codes are"),
        (lambda: assignments("a.b c=1"), "write NAME=a.b"),
        (lambda: parsing.split_options("'open", argparse.ArgumentParser()), "quotation"),
        (lambda: script("train.py", is_module=True), "Leave -m out"),
        (lambda: script("lesson.ipynb"), "nbdist export"),
        (lambda: script("package.train"), "add -m"),
    ],
)
def test_bad_input_says_what_to_write(read, words):
    with pytest.raises(OptionError, match=words):
        read()


def test_a_script_is_looked_for_only_where_this_machine_runs_it():
    described = describe_script("elsewhere.py", [1], False, Options(hosts="far.invalid"))
    assert (described.target, described.arguments) == ("elsewhere.py", ("1",))
