"""Pools that outlive their kernels."""

import concurrent.futures
import fcntl
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pexpect
import psutil
import pytest

import nbdist
from nbdist._cli import main
from nbdist._client import places
from nbdist._launch import first_host, logs, registry
from nbdist._launch.interpreter import own_command
from nbdist._protocol.clients import ReadLog
from nbdist._tools.doctor import pools as doctor
from support import PATIENCE, is_running, require, wait_until
from support.notebook import Notebook
from support.systemd import IN_A_LOGIN, fake_systemd

CPU = {"CUDA_VISIBLE_DEVICES": ""}
INIT = "%load_ext nbdist\n%dist_init -n 2 --env CUDA_VISIBLE_DEVICES= --keep shared"
TRAIN = """%%distributed --background
import os, time
def after(name):
    while not os.path.exists(os.path.join({folder!r}, name)): time.sleep(0.01)
print("seen")
after("first")
print("missed")
open(os.path.join({folder!r}, f"printed {{rank}}"), "w").close()
after("second")
print("live")
assert rank == 0
"""
# It gives up root only after its imports, since the interpreter may lie in root's home.
AS_NOBODY = """
import os, pwd, socket, sys
import nbdist._client, nbdist._views
user = pwd.getpwnam("nobody")
os.setgroups([]); os.setgid(user.pw_gid); os.setuid(user.pw_uid)
for attempt in (lambda: nbdist.attach("shared"), lambda: socket.socket(socket.AF_UNIX).connect(sys.argv[1])):
    try:
        attempt()
    except Exception as error:
        print(error)
"""


@pytest.fixture(scope="module")
def _kept():
    session = nbdist.start(2, quiet=True, env=CPU, keep="shared")
    session.detach()
    yield
    main(["stop", "shared"])


@pytest.fixture
def kept(_kept):
    """A client of the module's pool."""
    with nbdist.attach("shared", quiet=True) as session:
        session.run("mine = rank")
        yield session
        session.interrupt()
        session.run("assert mine == rank\ndist.barrier()")


def family(name):
    launcher = psutil.Process(registry.read(name).pid)
    return [launcher, *launcher.children(recursive=True)]


def test_a_pool_outlives_kernels_and_says_so(tmp_path, capsys):
    init = "%load_ext nbdist\n%dist_init -n 2 --keep own"
    with Notebook(tmp_path, CPU) as notebook:
        assert "by itself after 12 hours with no client and no cell" in notebook.run(init).text
        notebook.run("%%distributed\nmodel = torch.nn.Linear(2, 2)")
        processes = family("own")
        notebook.manager.restart_kernel()
        notebook.client.wait_for_ready(PATIENCE)
        assert "Attached to own: 2 ranks" in notebook.run(f"{init} --allow-rerun").text
        notebook.run("%%distributed\nmodel(torch.ones(2))\ndist.barrier()")
        assert "Detached from own" in notebook.run("%dist_detach").text
    assert main(["ps"]) == 0 and "kept as own" in capsys.readouterr().out
    assert "own is running, with 2 ranks" in doctor.kept().finding
    with nbdist.attach("own", quiet=True) as session:
        session.submit("while True: pass")
        assert main(["stop", "own"]) == 0
        with pytest.raises(nbdist.Interrupted, match=r"(?s)has been shut down by .*Its variables are gone"):
            session.wait()
    wait_until(lambda: not any(map(is_running, processes)))
    assert "own" not in registry.names()


def test_after_a_sigkill_the_cell_goes_on_and_attaching_shows_what_nobody_saw(kept, tmp_path):
    with Notebook(tmp_path) as first:
        first.run(f"{INIT} --allow-rerun")
        cell = first.run(TRAIN.format(folder=str(tmp_path)))
        first.until(lambda: "seen" in cell.text)
        wait_until(lambda: "seen" not in str(kept._connection.ask(ReadLog(only_unseen=True))))
        first.process.kill()
    (tmp_path / "first").touch()
    wait_until(lambda: len(list(tmp_path.glob("printed *"))) == 2)
    with Notebook(tmp_path) as second:
        attached = second.run(INIT)
        assert "It is running In[2] for a kernel" in attached.text
        second.until(lambda: "missed" in attached.text)
        assert "%dist_wait follows it" in second.attempt("%%distributed\nmine = 0").text
        (tmp_path / "second").touch()
        shown = second.attempt("%dist_wait").text
        assert "rank 1 raised AssertionError" in shown and "live" in attached.text + shown
        assert "seen" not in attached.text
        log = second.run("%dist_log -r 1 --tail 2")
        assert "[1] missed\n[1] live\n" in log.text and "seen" not in log.text and log.report["blame"] == [1]


def test_a_report_that_nobody_saw_is_shown_once_and_opens_in_the_debugger(kept, new_notebook, tmp_path, capsys):
    with nbdist.attach("shared", quiet=True) as starter:
        starter.submit(f"import os\nwhile not os.path.exists({str(tmp_path / 'go')!r}): pass\nshare = 1 / rank")
    (tmp_path / "go").touch()
    wait_until(lambda: "idle" in kept.activity())
    assert main(["status", "shared"]) == 0 and "rank 0 raised ZeroDivisionError" in capsys.readouterr().out
    assert new_notebook.run("%load_ext nbdist\n%dist_attach shared").report["blame"] == [0]
    assert "1000" in new_notebook.run("%dist_debug", answers=["p 1000 + rank", "q"]).text
    assert new_notebook.run("%dist_detach\n%dist_attach shared").reports == []


def test_several_clients_watch_and_one_runs(kept, tmp_path, capsys):
    kept.submit(f"import os\nprint('begun')\nwhile not os.path.exists({str(tmp_path / 'go')!r}): pass\nprint('done')")
    with nbdist.attach("shared", quiet=True) as watcher:
        for request in (lambda: watcher.run("pass"), watcher.restart, lambda: watcher.push(mine=0)):
            with pytest.raises(nbdist.OptionError, match=rf"is running cell \d+ for .*pid {os.getpid()}"):
                request()
        assert main(["status", "shared"]) == 0 and "while not os.path.exists" in capsys.readouterr().out
        (tmp_path / "go").touch()
        assert watcher.wait().stdout[1].endswith("done\n") and kept.wait().stdout[1] == "begun\ndone\n"
        kept.submit("while True: pass")
        assert watcher.interrupt()
        with pytest.raises(nbdist.Interrupted):
            kept.wait()
    with pytest.raises(nbdist.OptionError, match="%dist_attach shared"):
        watcher.run("pass")


def test_attaching_tells_of_a_death_that_no_cell_has_reported(kept, capsys):
    psutil.Process(kept.status()[1].pid).kill()
    wait_until(lambda: kept.status()[1].state == "dead")
    with nbdist.attach("shared") as session:
        assert "Rank 1 has died." in capsys.readouterr().out
        session.recover()
        session.run("mine = rank")


def test_the_terminal_attaches_and_leaves(kept):
    environment = {**os.environ, "IPY_TEST_SIMPLE_PROMPT": "1"}
    terminal = pexpect.spawn(sys.executable, ["-m", "nbdist", "attach", "shared"], PATIENCE, env=environment)
    terminal.expect(r"Attached to shared(?s:.*)In \[1\]")
    terminal.sendline("from_the_terminal = 7 * 6")
    terminal.expect(r"In \[2\]")
    terminal.sendline("exit")
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert kept.pull("from_the_terminal") == [42, 42]


def test_the_ranks_follow_the_latest_settings_of_any_kernel_and_a_new_rank_catches_up(kept, tmp_path):
    def settings(notebook):
        return notebook.run("%%distributed\nimport os\nprint(os.environ['LR'], os.path.basename(os.getcwd()))").text

    (tmp_path / "data").mkdir()
    with Notebook(tmp_path) as first, Notebook(tmp_path) as second:
        first.run("%env LR=1\n%cd data")
        first.run(f"{INIT} --allow-rerun")
        assert settings(first) == "[0-1] 1 data\n"
        second.run("%load_ext nbdist\n%dist_attach shared --allow-rerun")
        for notebook, rate in ((second, 2), (first, 3)):
            notebook.run(f"%env LR={rate}")
            assert settings(notebook) == f"[0-1] {rate} data\n"
        first.run("%dist_restart 1")
        assert "has run %dist_restart" in (text := settings(second)) and text.endswith("[0-1] 3 data\n")
        assert "Detached from shared" in second.run("%reload_ext nbdist").text
    kept.recover()
    kept.run("mine = rank")


def test_a_second_notebook_never_moves_the_first_ones_cells(kept, new_notebook, tmp_path):
    where = "import os\nwhere = os.getcwd(), os.getenv('SPLIT')"
    kept.run(where)
    before = kept.pull("where", 0)
    new_notebook.run(f"%env SPLIT=test\n{INIT}")
    new_notebook.run("%%distributed\nprint(where)")
    assert kept.peek("os.getcwd(), os.getenv('SPLIT')", 0) == before

    kept.submit("import time\nwhile True:\n    time.sleep(0.01)")
    kept.pause()
    assert re.search(r"That is paused by \S+ \(pid", new_notebook.attempt(f"%%distributed\n{where}").text)
    assert "keep the folder and the environment of cell" in new_notebook.run(f"%%distributed\n{where}").text
    assert kept.pull("where", 0) == before
    kept.interrupt()

    new_notebook.run(f"%%distributed\n{where}")
    assert kept.pull("where", 0) == (str(tmp_path), "test")
    kept.run(where)
    assert kept.pull("where", 0)[0] == before[0]


def test_the_stop_button_of_a_watcher_ends_only_its_waiting(kept, new_notebook):
    kept.submit("import time\nwhile True: print('on'); time.sleep(0.05)")
    new_notebook.run(INIT)
    waiting = new_notebook.attempt("%dist_wait", stop_when=lambda cell: "on" in cell.text)
    assert "The cell goes on" in waiting.text and "is running" in kept.activity()
    kept.pause()
    new_notebook.until(lambda: re.search(rf"It was paused by \S+ \(pid {os.getpid()} ", waiting.text))
    new_notebook.run("%dist_interrupt")
    with pytest.raises(nbdist.Interrupted, match=r"a kernel \(pid .*\) stopped the cell"):
        kept.wait()


def test_a_watcher_waits_for_the_cell_that_runs_now_and_learns_who_stopped_it(kept, tmp_path, capsys):
    kept.submit("while True: pass")
    with nbdist.attach("shared", quiet=True) as early, nbdist.attach("shared") as late:
        kept.interrupt()
        with pytest.raises(nbdist.Interrupted, match=r"^you stopped the cell"):
            kept.wait()
        with pytest.raises(nbdist.Interrupted, match=r"^\S+ \(pid .*\) stopped the cell"):
            early.wait()
        kept.submit(f"import os\nprint('begun')\nwhile not os.path.exists({str(tmp_path / 'go')!r}): pass\n'second'")
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(late.wait)
            try:
                wait_until(lambda: waiting.done() or "begun" in capsys.readouterr().out)
            finally:
                (tmp_path / "go").touch()
            assert waiting.result().results == {0: "'second'", 1: "'second'"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"nbdist": "0.0.1"}, "runs nbdist 0.0.1, and this is"),
        ({"version": 2}, "started by a newer nbdist"),
        ({"hostname": "login2", "address": "/no/socket"}, "started on login2: attach from there"),
        ({"version": None}, "cannot read"),
    ],
)
def test_an_entry_that_does_not_fit_is_a_clear_error_and_stays(kept, change, words):
    path = registry.path_of("other")
    path.write_text(json.dumps({**json.loads(registry.path_of("shared").read_text()), "name": "other", **change}))
    with pytest.raises(nbdist.OptionError, match=words):
        nbdist.start(2, keep="other")
    path.unlink()


def test_an_entry_stays_while_its_pool_may_be_running(kept, tmp_path, monkeypatch):
    entry = registry.read("shared")
    os.rename(entry.address, moved := f"{entry.address}.moved")
    try:
        with pytest.raises(nbdist.OptionError, match="is still running, but its socket"):
            nbdist.attach("shared")
        with socket.socket(socket.AF_UNIX) as deaf:  # what another machine's socket is, in a shared folder
            deaf.bind(entry.address)
            monkeypatch.setattr(socket, "gethostname", lambda: "login2")
            with pytest.raises(nbdist.OptionError, match="attach from there"):
                nbdist.start(2, keep="shared")
            with pytest.raises(SystemExit, match="This login has reached login2"):
                first_host.relay(entry.address, "shared", entry.hostname)
            monkeypatch.undo()
    finally:
        os.replace(moved, entry.address)
    assert registry.read("shared") == entry


def test_the_pools_temporary_folders_are_locked_against_cleaners(kept):
    files = [file.path for file in psutil.Process(kept.status()[0].pid).open_files()]
    scratch = next(os.path.dirname(path) for path in files if path.endswith(".stack"))
    for folder in (os.path.dirname(registry.read("shared").address), scratch):
        descriptor = os.open(folder, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # as systemd-tmpfiles asks
        os.close(descriptor)


def test_a_pool_leaves_a_login_whose_processes_systemd_kills(tmp_path, monkeypatch):
    require(sys.platform == "linux", "systemd runs only on Linux")
    fake_systemd(tmp_path, monkeypatch, "KillUserProcesses=yes\nKillExcludeUsers=nobody")
    in_a_login = f"import nbdist._launch.logout as logout; logout._control_groups = lambda: {IN_A_LOGIN!r}"
    python, flag, code = own_command("nbdist._launch.main")
    monkeypatch.setattr(places, "own_command", lambda module: [python, flag, f"{in_a_login}; {code}"])
    with nbdist.start(1, quiet=True, env=CPU, keep="scoped") as session:
        try:
            assert session.pull("__import__('os').getenv('IN_A_SCOPE')") == ["yes"]
            assert registry.runs_a_launcher(registry.read("scoped").pid)
        finally:
            session.shutdown()


def test_bad_requests_leave_the_pool_untouched(kept, capsys):
    with pytest.raises(nbdist.OptionError, match=r"other options \(--num-processes\)"):
        nbdist.start(3, env=CPU, keep="shared")
    for name, words in (("../x", "cannot name a pool"), ("absent", "no kept pool named absent. You have shared")):
        assert main(["stop", name]) == 2 and words in capsys.readouterr().err


def test_another_user_cannot_attach(kept):
    require(sys.platform == "linux" and os.getuid() == 0, "acting as another user needs root on Linux")
    command = [sys.executable, "-c", AS_NOBODY, registry.read("shared").address]
    by_name, by_socket = subprocess.check_output(command, text=True, timeout=PATIENCE).splitlines()
    assert "only a pool's owner can attach" in by_name and "Permission denied" in by_socket


@pytest.mark.parametrize(("end", "words"), [("forgotten", "without a client or a cell"), ("killed", "have gone")])
def test_the_end_of_a_pool_is_told_once(end, words):
    nbdist.start(1, quiet=True, env=CPU, keep=end, keep_timeout=1 if end == "forgotten" else PATIENCE).detach()
    processes = family(end)
    if end == "killed":
        processes[0].send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, processes)))
    assert main(["status", end]) == 2
    with pytest.raises(nbdist.OptionError, match=f"no longer running: .*{words}"):
        nbdist.start(1, keep=end)
    assert end not in registry.names()


def test_a_restart_brings_back_a_pool_that_was_ended_and_its_log_outlives_newer_ones():
    with nbdist.start(1, quiet=True, env=CPU, keep="idle") as session:
        log = Path(session._connection.place.log_file)
        for number in range(logs.LOGS_KEPT + 1):
            (log.parent / f"newer-{90_000_000 + number}.log").touch()
        logs.new_log(None)
        assert log.exists() and len(list(log.parent.glob("newer-*"))) <= logs.LOGS_KEPT
        processes = family("idle")
        processes[0].terminate()
        wait_until(lambda: not any(map(is_running, processes)) and not session.is_alive)
        session.restart()
        session.run("pass")
        session.shutdown()


def test_an_entry_of_format_1_opens():
    stored = (
        '{"name": "old", "address": "/a", "pid": 7, "hostname": "h", "nbdist": "1", "why_ended": "x", "version": 1}'
    )
    registry.path_of("old").parent.mkdir(parents=True, exist_ok=True)
    registry.path_of("old").write_text(stored)
    assert registry.read("old") == registry.KeptPool("old", "/a", 7, "h", "1", "x")
    registry.path_of("old").unlink()
