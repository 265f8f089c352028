"""A user's own test suite, run by a real pytest."""

import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from support import PATIENCE, is_running

MANUAL = (Path(__file__).parents[2] / "docs/testing.md").read_text()
SUITE = """
import os, pytest

SUPERVISORS = []

def test_first(dist_pool):
    dist_pool.run("import os; parent = os.getppid(); left_over = 1")
    SUPERVISORS.append(dist_pool.pull("parent", 0))

def test_hang(dist_pool):
    dist_pool.run("print('my own output')\\nif rank == 0: dist.barrier()")

def test_endless(dist_pool):
    dist_pool.run("while rank == 1: pass\\ndist.barrier()")

def test_crash(dist_pool):
    dist_pool.run("import os\\nif rank == 1: os._exit(3)\\ndist.barrier()")

def test_background_cell_left_running(dist_pool):
    dist_pool.submit("while True: pass")

def test_warm_but_empty(dist_pool):
    dist_pool.run("import os; parent = os.getppid(); assert 'left_over' not in globals(); dist.barrier()")
    assert [dist_pool.pull("parent", 0)] == SUPERVISORS
    open("supervisor", "w").write(str(SUPERVISORS[0]))

@pytest.mark.nbdist(0)
def test_bad_marker(dist_pool):
    pass
"""


def run_pytest(folder, *options):
    """By test: what failed in it, or nothing."""
    command = [sys.executable, "-m", "pytest", "--junit-xml=results.xml", "-o", "junit_logging=all", *options]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=2 * PATIENCE)
    cases = ElementTree.parse(folder / "results.xml").iter("testcase")
    return {c.get("name"): "".join(c.itertext()) if {"failure", "error"} & {e.tag for e in c} else "" for c in cases}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for code, name in re.findall(r"```python\n(# (\S+\.py)\n.*?)```", MANUAL, re.DOTALL):
        (folder / name).write_text(code)
    (folder / "test_faults.py").write_text(SUITE)
    return folder


@pytest.fixture(scope="module")
def failures(project):
    return run_pytest(project, "-o", "nbdist_timeout=8", "--strict-markers")


def test_the_manuals_examples_pass(failures):
    assert [failures[name] for name in ("test_mean", "test_uneven_batches_are_caught")] == ["", ""]


def test_a_hang_fails_its_test_with_the_report_and_the_output(failures):
    for part in ("HangError", "rank 1, which has finished", "dist.barrier()", "] my own output"):
        assert part in failures["test_hang"]


def test_a_cell_that_never_ends_is_stopped(failures):
    assert "HangError" in failures["test_endless"] and "while rank == 1" in failures["test_endless"]


def test_later_tests_get_the_same_pool_with_empty_ranks(failures, project):
    assert "RankDiedError" in failures["test_crash"]
    assert failures["test_background_cell_left_running"] == failures["test_warm_but_empty"] == ""
    supervisor = int((project / "supervisor").read_text())
    assert not (psutil.pid_exists(supervisor) and is_running(psutil.Process(supervisor)))


def test_a_bad_marker_is_a_plain_error(failures):
    assert "dist_pool: cannot start 0 ranks" in failures["test_bad_marker"]


def test_the_plugin_is_opt_in(tmp_path):
    (tmp_path / "test_one.py").write_text("def test_one(dist_pool): pass")
    assert "fixture 'dist_pool' not found" in run_pytest(tmp_path)["test_one"]
