import json
import os
import resource
import subprocess
import sys

from support import PATIENCE
from support.moved_names import without_name

NAMES = ["versions", "gpus", "shared memory", "memory", "open files", "host name", "widgets"]
NAMES += ["kept pools", "logs", "all_reduce", "patches"]


def doctor(*options, env=None, before=None):
    command = [sys.executable, "-m", "nbdist", "doctor", *options]
    environment = {**os.environ, **(env or {})}
    return subprocess.run(command, env=environment, preexec_fn=before, capture_output=True, text=True, timeout=PATIENCE)


def by_name(text):
    return {check["name"]: check for check in json.loads(text)["checks"]}


def test_a_warning_comes_with_its_fix_and_does_not_fail():
    done = doctor("--json", before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512)))
    checks = by_name(done.stdout)
    assert done.returncode == 0 and json.loads(done.stdout)["healthy"]
    assert list(checks) == NAMES
    assert checks["all_reduce"]["status"] == checks["versions"]["status"] == checks["widgets"]["status"] == "ok"
    assert checks["patches"]["status"] == "ok" and "guard" in checks["patches"]["finding"]
    assert checks["open files"]["status"] == "warning" and "nofile" in checks["open files"]["fix"]


def test_a_pool_that_cannot_connect_fails():
    done = doctor(env={"GLOO_SOCKET_IFNAME": "nowhere0"})
    assert done.returncode == 1
    assert "failed   all_reduce" in done.stdout and "Fix: GLOO_SOCKET_IFNAME=nowhere0 names no interface" in done.stdout


def test_the_doctor_runs_where_a_dependency_is_broken(tmp_path):
    for name in ("ipyparallel", "anywidget"):
        (tmp_path / f"{name}.py").write_text(f"raise ImportError('{name} is damaged')")
    done = doctor("--json", env={"PYTHONPATH": str(tmp_path)})
    checks = by_name(done.stdout)
    assert done.returncode == 1 and list(checks) == NAMES
    assert "ipyparallel is damaged" in checks["all_reduce"]["finding"]
    assert "anywidget is damaged" in checks["widgets"]["finding"]
    assert all(check["fix"] for check in checks.values() if check["status"] != "ok")


def test_a_patch_that_failed_is_named(tmp_path):
    done = doctor("--json", env=without_name(tmp_path, "_C._collect_all"))
    verdict = by_name(done.stdout)["patches"]
    assert done.returncode == 0 and verdict["status"] == "warning"
    assert "guard" in verdict["finding"] and "_collect_all" in verdict["finding"]


def test_bad_options_are_refused():
    done = doctor("-n", "0")
    assert done.returncode == 2 and "cannot start 0 ranks" in done.stderr


def test_the_magic_leaves_the_running_pool_alone(notebook):
    notebook.run("%%distributed\nkept = rank")
    assert by_name(notebook.run("%dist_doctor --json").text)["all_reduce"]["status"] == "ok"
    assert "[0, 1]" in notebook.run("%dist_pull kept\nkept").text
    assert "False" in notebook.run("import sys; 'torch' in sys.modules").text


def test_the_magic_takes_the_counts_of_configured_hosts(new_notebook):
    new_notebook.run("%load_ext nbdist\n%config NBDist.hosts = 'localhost:3'")
    assert "3 ranks" in str(by_name(new_notebook.run("%dist_doctor --json").text)["all_reduce"])
