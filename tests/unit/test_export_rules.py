"""What `nbdist export` makes of a notebook file, and what it refuses."""

import codecs
import json

import pytest
from nbformat import v3, v4

from support.exporting import START, exporter, notebook_of


@pytest.fixture
def export(tmp_path, capsys):
    return exporter(tmp_path, capsys)


def tagged(code, tag):
    return v4.new_code_cell(code, metadata={"tags": [tag]})


def cells_in(script):
    return script[script.index("# Cell") :]


def test_simple_cells_stay_as_they_were_written(export):
    cells = [
        START,
        v4.new_markdown_cell("## Settings\n```python\n# no heading\n```"),
        "config = {'lr': 0.1}  # tuned\n%dist_push config",
        "%%rank [0,1]\n# why\nconfig.clear()\nconfig",
    ]
    assert cells_in(export(cells)).splitlines() == [
        "# Cell 3, which ran in the notebook: Settings",
        "config = {'lr': 0.1}  # tuned",
        "",
        "",
        "# Cell 4",
        "if rank in (0, 1):",
        "    # why",
        "    config.clear()",
        "    print(config)",
        "wait_for_all_ranks()",
        "",
        "torch.distributed.destroy_process_group()",
    ]


def test_only_local_cells_that_feed_a_push_are_carried(export):
    cells = [
        "%pip install nbdist",
        "import matplotlib.pyplot as plt\nunrelated = 1",
        "data = ['replaced']",
        "data = [1]",
        "data.append(2)",
        "print(data)\nplt.plot(data)",
        tagged("open('prepared', 'w')", "keep-in-export"),
        START + "\n%dist_push data",
        "data.append('too late')",
        "%%distributed\nprint(data)",
    ]
    script = export(cells)
    assert "feeds no push: cell 1, cell 2, cell 3, cell 6, cell 9." in script
    assert "data.append(2)" in script and "prepared" in script
    assert not any(word in script for word in ("plt", "unrelated", "replaced", "too late"))


@pytest.mark.parametrize(
    ("before", "cell", "on_ranks"),
    [
        ("%dist_init", "probe = 1", False),
        ("%dist_init --auto", "probe = 1", True),
        ("%dist_mode -e", "%%time\nprobe = 1", True),
        ("%config NBDist.auto = True", "probe = 1", False),
        ("%config NBDist.auto = True\n%dist_init", "probe = 1", True),
        ("%dist_init --auto", "\n# mine\n%%local\nprobe = 1", False),
        ("%dist_init --auto", "probe = 1\n%dist_status", False),
        ("%dist_init --auto", "!wget probe", False),
        ("%dist_init --auto\n%dist_mode -d", "probe = 1", False),
        ("%dist_init --auto\n%dist_shutdown", "probe = 1", False),
        ("%dist_init", "%%time\n%%distributed\nprobe = 1", True),
        ("%dist_init", "%%distributed --show 0 --background  # a note\n%%time\nprobe = 1", True),
    ],
)
def test_cells_go_where_the_magics_send_them(export, before, cell, on_ranks):
    assert ("probe" in export([before, cell, "%%distributed\npass"])) == on_ranks


@pytest.mark.parametrize(
    ("options", "command"),
    [
        ("-n 4", "torchrun --standalone --nproc-per-node 4 train.py"),
        ("-g 1,3", "CUDA_VISIBLE_DEVICES=1,3 torchrun --standalone --nproc-per-node 2 train.py"),
        ("-n {count}", "--nproc-per-node RANKS train.py"),
        ("--hosts a:2,b:2", "--nnodes HOSTS"),
    ],
)
def test_the_script_says_how_to_run_it(export, options, command):
    assert command in export([f"%dist_init {options}", "%%distributed\npass"])


def test_hosts_from_the_configuration_count_too(export):
    assert "--nnodes HOSTS" in export(["%config NBDist.hosts = 'a:2,b:2'", "%%distributed\npass"])


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["%%distributed\n%timeit 1 + 1"], "`%timeit 1 + 1` works only in IPython"),
        (["%%distributed\n!echo {rank}"], "works only in IPython"),
        (["%%distributed\nget_ipython()"], "works only in IPython"),
        (["%%distributed\nimport asyncio\nawait asyncio.sleep(0)"], "Use asyncio.run"),
        (["%%distributed\nif True\n    pass"], "not valid Python"),
        (["%%distributed\nimport nbdist"], "imports nbdist"),
        (["%%distributed --quickly\npass"], "--quickly"),
        (["%%rank {chosen}\npass"], "known only to a kernel"),
        (["%%rank 2\npass"], "no rank 2 in a pool of 2"),
        (["lr = 1", "%%distributed\nprint(lr)"], "`lr`, which no exported cell before it defines on the ranks"),
        ([tagged("%%distributed\nx = 1", "skip-export"), "%%distributed\nprint(x)"], "uses `x`"),
        (["%dist_push nothing"], "pushes `nothing`"),
        (["for x in (1, 2):\n    %dist_push x"], "inside another statement"),
        (["%dist_push model --from-rank 0"], "--from-rank"),
        (["%dist_restart 1"], "cannot replace some of its ranks"),
        (["%dist_init -n 3", "%%distributed\npass"], "another pool"),
        (["%load_ext nbdistributed"], "Load nbdist instead"),
        (["import nbdist\npool = nbdist.current()", "pool.run('x = 1')"], "`pool.run` has no translation"),
        (["%%distributed\nf = 1", "def f(): pass\ng = f\n%dist_push g"], "Rename one of them"),
        (
            ["def g(): pass\ndef f(): g()\n%dist_push f g", "def g(): 1\n%dist_push f", "%%distributed\nf()"],
            "uses `g`, but the notebook has changed that",
        ),
        (["k = 1\ndef f(): return k\n%dist_push f", "k = 2\nx = f()\n%dist_push x"], "Push `k` too"),
        (["%dist_restore"], "%dist_restore has no translation"),
        (["%dist_run train.py --lr 3"], "%dist_run has no translation"),
        (["%%distributed --background\npass", "%dist_interrupt"], "it stops cell 3"),
        ([tagged("x = 1\n%dist_push x\n1 / 0", "raises-exception")], "before its push or after it"),
    ],
)
def test_what_has_no_translation_is_an_error_that_names_its_cell(export, tmp_path, cells, reason):
    cells = [START, "%%distributed\npass", *cells]
    error = export(cells, "-o", tmp_path / "train.py", fails=True)
    assert f"cannot export cell {len(cells)} (" in error and reason in error
    assert not (tmp_path / "train.py").exists()
    assert f"Left out by --skip: cell {len(cells)}." in export(cells, "--skip", len(cells))


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        ("%cd -", "`%cd -` works only in IPython"),
        ("%env SPLIT=$split", "works only in IPython"),
        ("%env RANK=3", "sets RANK"),
        ("import torch\ntorch.backends.cudnn.allow_tf32 = False\nx = 1\n%dist_push x", "Set it on the ranks"),
    ],
)
def test_a_change_to_the_notebooks_process_that_has_no_translation_is_refused(export, cell, reason):
    assert reason in export([START, cell, "%%distributed\npass"], fails=True)


def test_saving_and_recovering_leave_no_trace(export):
    with_saves = export([START, "%%distributed --save-every 5\nx = 1", "%dist_save\n%dist_recover"])
    assert with_saves == export([START, "%%distributed\nx = 1"])


def test_a_push_of_what_was_pulled_names_the_pull(export):
    cells = [START, "%%distributed\nx = rank", "%dist_pull x", "y = sum(x)\n%dist_push y"]
    assert "cannot export cell 3 (`%dist_pull x`)" in export(cells, fails=True)


PLAIN = [
    START,
    "# größe\nlr = 0.1\n%dist_push lr",
    "%%rank 0\nprint('é', lr)",
    "%%distributed\nfor i in (1, 2):\n\tprint(i)",
]


def saved(cells, **options):
    return json.dumps(notebook_of(cells), ensure_ascii=False, indent=1, **options)


def in_format_3(cells):
    sheet = v3.new_worksheet(cells=[v3.new_code_cell(input=cell) for cell in cells])
    return v3.writes_json(v3.new_notebook(worksheets=[sheet])).encode()


def without_ids(cells):
    listed = [{"cell_type": "code", "metadata": {}, "source": cell.splitlines(True)} for cell in cells]
    return json.dumps({"nbformat": 4, "nbformat_minor": 0, "metadata": {}, "cells": listed}).encode()


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(in_format_3(PLAIN), id="nbformat 3"),
        pytest.param(without_ids(PLAIN), id="nbformat 4.0"),
        pytest.param(codecs.BOM_UTF8 + saved(PLAIN).encode(), id="BOM"),
        pytest.param(saved(PLAIN).encode("utf-16"), id="UTF-16"),
        pytest.param(saved(PLAIN).replace("\n", "\r\n").encode(), id="CRLF in the file"),
        pytest.param(saved([cell.replace("\n", "\r\n") for cell in PLAIN]).encode(), id="CRLF in the cells"),
        pytest.param(saved([f"\n  \n{cell}\n\n" for cell in PLAIN]).encode(), id="blank lines"),
        pytest.param(saved([cell.replace("%%", "# @title Step\n\n%%") for cell in PLAIN]).encode(), id="comments"),
    ],
)
def test_notebooks_as_people_save_them_export_alike(export, file):
    assert export(file) == export(PLAIN)


@pytest.mark.parametrize("file", [b"", b"print(1)", b"[]", b'{"cells": [', b'{"nbformat": 9}', b"\xff\x00\xfe"])
def test_a_file_that_is_no_notebook_is_refused(export, file):
    assert "is not a notebook that can be read" in export(file, fails=True)


def test_a_notebook_in_another_encoding_is_refused_with_the_fix(export):
    assert "neither UTF-8 nor UTF-16" in export('{"cells": ["café"]}'.encode("latin-1"), fails=True)


def test_bad_requests_are_refused(export, tmp_path):
    assert "no cell of lesson.ipynb runs on the ranks" in export(["x = 1"], fails=True)
    assert "--skip names no code cell" in export(PLAIN, "--skip", "40", fails=True)
    assert "--skip: cannot read" in export(PLAIN, "--skip", "last", fails=True)
    assert "cannot write" in export(PLAIN, "-o", tmp_path / "missing" / "train.py", fails=True)
    assert "a notebook's name" in export(PLAIN, "-o", tmp_path / "lesson.ipynb", "--force", fails=True)


def test_an_edited_script_is_replaced_only_by_force(export, tmp_path):
    script = tmp_path / "train.py"
    export(PLAIN, "-o", script)
    export(PLAIN, "-o", script)
    script.write_text("my own work")
    assert "--force" in export(PLAIN, "-o", script, fails=True)
    assert script.read_text() == "my own work"
    export(PLAIN, "-o", script, "--force")
    assert "lr = 0.1" in script.read_text()


@pytest.mark.parametrize(
    ("code", "exported"),
    [
        ("if rank == 0: breakpoint()", "if rank == 0: pass"),
        ("dist.breakpoint(1)  # look", "pass  # look"),
        ("import pdb as p; p.set_trace()", "import pdb as p; pass"),
        ("from torch import distributed as d\nd.breakpoint()", "as d\npass"),
        ("def f():\n    __import__('pdb').set_trace()", "def f():\n    pass"),
        ("rank or breakpoint()\nx = 1", "rank or None"),
    ],
)
def test_a_debugger_is_left_out_with_a_note(export, code, exported):
    script = export([START, f"%%distributed\n{code}"])
    assert exported in script and "the debugger's calls in cell 2." in script


def test_a_debugger_in_a_pushed_function_is_left_out_too(export):
    script = export([START, "def f():\n    breakpoint()\n%dist_push f", "%%distributed\nf()"])
    assert "breakpoint" not in script and "the debugger's calls in cell 2." in script


def test_what_only_looks_like_a_debugger_stays_and_input_gets_a_note(export):
    code = "def breakpoint(): pass\nbreakpoint()\ntorch.nn.set_trace('breakpoint()')\nname = input()"
    script = export([START, f"%%distributed\n{code}"])
    assert code in script and "debugger" not in script and "waits for input in cell 2." in script
