"""Nothing outlives the kernel; and when a part of the pool fails, there is a clear error and a way back."""

import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist._protocol.listener import Listener
from support import is_running, require, wait_until
from support.notebook import Notebook
from support.pools import coordinator_of, log_of

CPU = {"CUDA_VISIBLE_DEVICES": ""}
ALL_REDUCE = "total = torch.tensor([rank + 1])\ndist.all_reduce(total)\nassert total.item() == 3"
STUBBORN_WORK = """%%distributed
import os, signal, subprocess, time
loader = iter(torch.utils.data.DataLoader(range(1000), num_workers=1))
next(loader)
subprocess.run("trap '' TERM; sleep 600 &", shell=True, start_new_session=True)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
dist.barrier()
print("blocked", flush=True)
time.sleep(600) if rank else dist.all_reduce(torch.ones(1))
"""


def kill(*processes):
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            action(process)


@pytest.fixture
def scratch():
    """A temporary folder with a short path, since multiprocessing puts Unix sockets there."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.mark.parametrize("end", ["restart", "kernel", "kernel with a fork", "supervisor", "keeper", "launcher"])
def test_no_process_and_no_file_is_left(tmp_path, scratch, end):
    with Notebook(tmp_path, {**CPU, "TMPDIR": str(scratch)}) as notebook, contextlib.ExitStack() as afterwards:
        notebook.run("%load_ext nbdist\n%dist_init -n 2")
        (launcher,) = notebook.process.children()
        (keeper,) = [child for child in launcher.children() if child.children()]
        if end == "kernel with a fork":
            notebook.run("import os, time\nif not os.fork(): time.sleep(600); os._exit(0)")
            afterwards.callback(kill, *set(notebook.process.children()) - {launcher})
        cell = notebook.submit(STUBBORN_WORK)
        notebook.until(lambda: "blocked" in cell.text)
        processes = [launcher, *launcher.children(recursive=True)]
        assert len(processes) >= 10 and any(scratch.glob("nbdist-*"))
        if end == "restart":
            notebook.manager.restart_kernel()
        else:
            kill(
                {"supervisor": keeper.children()[0], "keeper": keeper, "launcher": launcher}.get(end, notebook.process)
            )
        if end in ("supervisor", "keeper", "launcher"):
            cause = "launcher has ended" if end == "launcher" else "the supervisor on localhost was killed by SIGKILL"
            assert cause in notebook.finish(cell).text
            assert "%dist_restart" in notebook.attempt("%%distributed\npass").text
            notebook.run("%dist_restart")
            notebook.run(f"%%distributed\n{ALL_REDUCE}")
            notebook.run("%dist_shutdown")
        wait_until(lambda: not any(map(is_running, processes)) and not any(scratch.iterdir()))


def test_a_program_that_exits_without_a_shutdown_leaves_nothing(tmp_path):
    code = (
        "import nbdist, psutil\nnbdist.start(1, quiet=True)\nprint(*(p.pid for p in psutil.Process().children(True)))"
    )
    env = {**os.environ, **CPU, "TMPDIR": str(tmp_path)}
    pids = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True).stdout.split()
    assert len(pids) == 7 and not any(psutil.pid_exists(int(pid)) for pid in pids)
    assert list(tmp_path.iterdir()) == []


def service(session, name):
    session.run("import os; supervisor = os.getppid(); kept = rank")
    children = psutil.Process(session.pull("supervisor", 0)).children()
    return next(child for child in children if any(file.path.endswith(f"/{name}.log") for file in child.open_files()))


@pytest.mark.parametrize("name", ["controller", "store"])
def test_a_service_that_is_killed_between_cells_is_started_again(notebook, name):
    notebook.run("%%distributed\nkept = rank")
    logs = {process: [file.path for file in process.open_files()] for process in notebook.descendants()}
    kill(next(process for process, paths in logs.items() if any(path.endswith(f"/{name}.log") for path in paths)))
    log = Path(notebook.run("import nbdist\nprint(nbdist.current()._connection.place.log_file)").text.strip())
    wait_until(lambda: f"the {name} was killed" in log.read_text())
    cell = notebook.run(f"%%distributed\nassert kept == rank\ndist.new_group([0, 1])\n{ALL_REDUCE}")
    assert f"The pool's {name} was killed by SIGKILL, and was started again." in cell.text


@pytest.mark.parametrize("name", ["controller", "store"])
def test_a_service_that_is_killed_during_a_cell_does_not_stop_it(pool, name):
    session = pool(2)
    victim = service(session, name)
    result = session.run(
        f"""
import psutil, time
if rank == 0:
    os.kill({victim.pid}, 9)
while psutil.pid_exists({victim.pid}):
    time.sleep(0.01)
{ALL_REDUCE}"""
    )
    assert f"The pool's {name} was killed by SIGKILL" in " ".join(result.report.pool)
    session.run(f"assert kept == rank\ndist.new_group([0, 1])\n{ALL_REDUCE}")


@pytest.fixture
def small_disk(tmp_path):
    """A kernel whose temporary folder is a small file system of its own."""
    require(sys.platform == "linux" and os.geteuid() == 0 and shutil.which("unshare"), "mounting needs Linux and root")
    scratch, python = tmp_path / "tmp", tmp_path / "python"
    scratch.mkdir()
    inside = 'mount -t tmpfs -o size=4m,nr_inodes=200 tmpfs "$TMPDIR" && exec "$0" "$@"'
    python.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{inside}' '{sys.executable}' \"$@\"\n")
    python.chmod(0o755)
    require(subprocess.run(["unshare", "--mount", "true"]).returncode == 0, "this machine does not allow mounting")
    with Notebook(tmp_path, {**CPU, "TMPDIR": str(scratch)}, str(python)) as notebook:
        notebook.run("%load_ext nbdist")
        yield notebook


FILL = """
import contextlib, os, pathlib
filler = pathlib.Path(os.environ["TMPDIR"], "filler")
with contextlib.suppress(OSError):
    filler.write_bytes(bytes(8 << 20))
os.truncate(filler, filler.stat().st_size - {room})
"""


def test_a_full_temporary_folder(small_disk):
    notebook = small_disk
    notebook.run(FILL.format(room=100_000))
    cell = notebook.attempt("%dist_init -n 2")
    assert cell.status == "error" and "Free some space, or set TMPDIR" in cell.text
    notebook.run("filler.unlink()\n%dist_init -n 2")
    notebook.run(FILL.format(room=0))
    assert "still heard" in notebook.run(f"%%distributed\nkept = rank\nprint('still heard ' * 1000)\n{ALL_REDUCE}").text
    assert notebook.attempt("%%distributed\nimport os\nif rank: os.abort()\ndist.barrier()").report["blame"] == [1]
    notebook.run(f"%%distributed\nassert rank or kept == 0\n{ALL_REDUCE}")


def test_a_kernel_that_runs_out_of_descriptors(new_notebook):
    new_notebook.run(
        """%load_ext nbdist
import nbdist, psutil, resource
get_ipython().history_manager.save_thread.stop()  # it opens and closes files at moments of its own
limits = resource.getrlimit(resource.RLIMIT_NOFILE)"""
    )
    for spare in (1, 4):  # too few for one or another of the launcher's pipes
        new_notebook.run(
            f"resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + {spare}, limits[1]))"
        )
        cell = new_notebook.attempt("%dist_init -n 2")
        assert "StartupError" in cell.text and "ulimit -n" in cell.text and new_notebook.descendants() == []
        new_notebook.run("resource.setrlimit(resource.RLIMIT_NOFILE, limits)")
    new_notebook.run("%dist_init -n 1")


def test_a_rank_that_runs_out_of_descriptors(pool):
    session = pool(2)
    session.run("import resource\nkept = rank\nresource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))")
    with pytest.raises(nbdist.RankError, match="Too many open files") as raised:
        session.run("files = []\nwhile rank: files.append(open('/dev/null'))\ndist.barrier()")
    assert raised.value.report.blame == [1] and "could not be rebuilt (rank 1: OSError" in str(raised.value)
    session.run("files.clear()")
    session.run(f"assert kept == rank\n{ALL_REDUCE}")


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is Linux's")
def test_a_supervisor_that_runs_out_of_descriptors_keeps_its_other_ranks(pool):
    session = pool(2)
    supervisor = service(session, "store").parent()
    limits = supervisor.rlimit(resource.RLIMIT_NOFILE)
    supervisor.rlimit(
        resource.RLIMIT_NOFILE, (max(map(int, os.listdir(Path(f"/proc/{supervisor.pid}/fd")))) - 4, limits[1])
    )
    with pytest.raises(nbdist.RankDiedError, match="Too many open files"):
        session.run("if rank: os._exit(3)\ndist.barrier()")
    supervisor.rlimit(resource.RLIMIT_NOFILE, limits)
    session.restart(1)
    session.run(f"assert rank or kept == 0\n{ALL_REDUCE}")


def test_a_save_on_a_full_disk_is_a_clear_error_and_the_earlier_one_stays(small_disk):
    small_disk.run("%dist_init -n 2")
    small_disk.run("%%distributed\nx = torch.full((9,), rank)")
    small_disk.run("%dist_save x")
    small_disk.run("%%distributed\nx = torch.rand(1_000_000)")
    assert "No space left on device. Any earlier save is kept." in small_disk.attempt("%dist_save x").text
    small_disk.run("%dist_restore")
    small_disk.run("%%distributed\nassert x.tolist() == [rank] * 9")


def test_a_killed_coordinator_costs_no_variable_no_cell_and_no_verdict(pool, tmp_path):
    session = pool(2)
    session.run("import os\nkept, runs = rank, 0")
    coordinator_of(session).kill()
    session.run(f"runs += 1\n{ALL_REDUCE}")
    for last_line in (ALL_REDUCE, "if rank: dist.barrier()"):
        gate = tmp_path / str(len(last_line))
        waits = f"inside = 1\nwhile not os.path.exists({str(gate)!r}): pass\ndel inside"
        session.submit(f"runs += 1\n{waits}\nprint('on')\n{last_line}")
        wait_until(lambda: len(session.ranks_that_define("inside")) == 2)
        kill(victim := coordinator_of(session))
        wait_until(lambda: not is_running(victim))
        gate.touch()
        try:
            result = session.wait()
            assert last_line == ALL_REDUCE and result.stdout == {0: "on\n", 1: "on\n"}
            assert "The pool's coordinator was killed by SIGKILL" in " ".join(result.report.pool)
        except nbdist.HangError as error:
            assert last_line != ALL_REDUCE and (error.report.kind, error.report.blame) == ("missing", [0])
    session.run(f"assert (kept, runs) == (rank, 3)\n{ALL_REDUCE}")
    assert "is judged missing, with the blame on ranks [0]" in log_of(session)


def test_a_coordinator_that_does_not_answer_is_named_and_then_replaced(tmp_path, monkeypatch):
    impatient = "if 'nbdist._launch' in sys.orig_argv[-1]:\n    from nbdist._launch import main\n"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\n{impatient}    main._SECONDS_OF_SILENCE = 3")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    shown = []
    monkeypatch.setattr(Listener, "progress", lambda _, text: shown.append(text))
    with nbdist.start(1, quiet=True, env=CPU) as session:
        session.run("kept = 1")
        coordinator_of(session).suspend()
        assert session.run("kept").results == {0: "1"}
        assert any("has not answered" in text for text in shown) and "stopped answering" in log_of(session)
