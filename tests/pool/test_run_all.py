"""Restart and Run All never replaces what a kept pool holds."""

import subprocess
import sys

import psutil
import pytest

import nbdist
from nbdist._cli import main
from support import PATIENCE, wait_until
from support.notebook import Notebook

CPU = {"CUDA_VISIBLE_DEVICES": ""}
INIT = "%load_ext nbdist\n%dist_init -n 2 --env CUDA_VISIBLE_DEVICES= --keep again"
ATTACH = "%load_ext nbdist\n%dist_attach again"
SET_UP = "%%distributed\nmodel = 'fresh'"
TRAIN = """%%distributed --background
import os, time
model = 'trained'
print('training')
while not os.path.exists({enough!r}):
    time.sleep(0.01)
"""
STOP = "this was not run"


@pytest.fixture(scope="module")
def owner():
    """A client that is never stopped, through which the tests set and read the state."""
    session = nbdist.start(2, quiet=True, env=CPU, keep="again")
    yield session
    session.detach()
    main(["stop", "again"])


@pytest.fixture
def trained(owner):
    owner.interrupt()
    owner.run("model = 'trained'")
    return owner


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Notebook(tmp_path_factory.mktemp("kernel")) as notebook:
        (notebook.folder / "set_up.py").write_text("model = 'fresh'")
        yield notebook


@pytest.fixture
def notebook(kernel):
    """As good as a new kernel, and quicker."""
    kernel.run("import nbdist._client.rerun_guard as guard\nguard._stops_shown.clear()\nmodel = 'fresh'")
    yield kernel
    kernel.run("%unload_ext nbdist")


def restart(notebook):
    notebook.manager.restart_kernel()
    notebook.client.wait_for_ready(PATIENCE)


def run_all(notebook, *cells):
    """The cell that stopped the run, or None."""
    for code in cells:
        cell = notebook.attempt(code)
        if cell.status != "ok":
            return cell
    return None


def test_run_all_stops_in_every_state_of_the_training(trained, new_notebook, tmp_path):
    notebook = new_notebook
    cells = INIT, SET_UP, TRAIN.format(enough=str(tmp_path / "enough")), "%dist_wait"

    def assert_that_run_all_stops(words):
        text = run_all(notebook, *cells).text
        assert STOP in text and words in text
        assert trained.peek("model", 0) == "trained"

    notebook.run(f"{INIT} --allow-rerun")
    training = notebook.run(cells[2])
    notebook.until(lambda: "training" in training.text)
    waiting = notebook.submit("print('waiting', flush=True)\n%dist_wait")
    notebook.until(lambda: "waiting" in waiting.text)
    restart(notebook)
    assert_that_run_all_stops("%dist_wait follows it")

    notebook.run("%dist_pause")
    assert_that_run_all_stops("That is paused")

    notebook.run("%dist_resume")
    (tmp_path / "enough").touch()
    notebook.run("%dist_wait")
    assert_that_run_all_stops("Its last cell, In[2], finished")

    psutil.Process(trained.status()[1].pid).kill()
    wait_until(lambda: trained.status()[1].state == "dead")
    restart(notebook)
    assert_that_run_all_stops("Rank 1 has died")

    notebook.run("%dist_restart")
    assert run_all(notebook, *cells) is None


@pytest.mark.parametrize(
    "cells",
    [
        (ATTACH, SET_UP),
        (INIT, "%%rank 0\nglobals().update(model='fresh')"),
        (f"{INIT} --auto", "model = 'fresh'"),
        (f"{INIT}\n%dist_run set_up.py",),
        (INIT, "%dist_push model"),
        (INIT, "%dist_restore"),
        (INIT, "%dist_recover model"),
        (INIT, "%dist_restart"),
        (INIT, "%dist_reset"),
        (INIT, "%dist_pull model", "%sync", "%%distributed\nprint(model, len(model))", "%dist_shutdown"),
        (INIT, f"%%capture\n{SET_UP}", SET_UP),
        (INIT, "try:\n    %dist_push model\nfinally:\n    %dist_shutdown"),
        ("import nbdist\nwith nbdist.attach('again') as session:\n    session.run('del model')",),
    ],
    ids=lambda cells: cells[-1].splitlines()[-1],
)
def test_the_first_cell_that_could_do_harm_is_stopped(trained, notebook, cells):
    assert run_all(notebook, *cells[:-1]) is None
    stopped = notebook.attempt(cells[-1])
    assert stopped.status == "error" and STOP in stopped.text
    assert trained.pull("model") == ["trained", "trained"]


def test_it_stops_once_also_where_one_cell_attaches_anew_and_sets_up(trained, notebook):
    cell = "%reload_ext nbdist\n%dist_attach again\n%dist_push model"
    assert STOP in notebook.attempt(cell).text
    notebook.run(cell)
    assert trained.pull("model") == ["fresh", "fresh"]


def test_a_stop_at_another_cell_is_no_consent_to_run_all(trained, notebook):
    look = "%%distributed\nprint(model.upper())"
    assert STOP in run_all(notebook, INIT, look).text
    assert STOP in run_all(notebook, INIT, SET_UP).text
    notebook.run(look)
    assert STOP in run_all(notebook, INIT, SET_UP).text
    assert trained.pull("model") == ["trained", "trained"]
    assert run_all(notebook, INIT, SET_UP, look) is None


def test_an_empty_pool_stops_nothing(trained, notebook):
    trained.restart()
    assert run_all(notebook, INIT, "%%distributed\nprint(rank)", SET_UP, SET_UP) is None


def test_attaching_tells_how_the_last_cell_ended(trained, notebook):
    with pytest.raises(nbdist.RankError):
        trained.run("1 / rank")
    assert "did not finish: rank 0 raised ZeroDivisionError" in notebook.run(ATTACH).text


def test_a_program_that_is_run_again_cannot_replace_or_end_anything(trained):
    program = f"""
import nbdist
session = nbdist.start(2, env={CPU!r}, keep="again")
try:
    session.run("model = 'fresh'")
finally:
    session.shutdown()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1 and 'nbdist.attach("again")' in done.stderr
    assert trained.pull("model") == ["trained", "trained"]
    with nbdist.start(2, quiet=True, env=CPU, keep="again", allow_rerun=True) as session:
        session.run("model = 'fresh'")
