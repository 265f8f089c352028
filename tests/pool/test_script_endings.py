"""However `nbdist run` ends its ranks, a handler gets one signal and torchrun's time."""

import contextlib
import os
import signal

import psutil
import pytest

from support import wait_until
from support.scripts import NBDIST, TORCHRUN, finish, launch, started, write

# A handler stays at work for longer than any of nbdist's own short waits, and notes each time that it is entered.
HANDLERS = """
import atexit, signal

def note(name, text):
    with open(name, "a") as file:
        file.write(text + "\\n")

def handle(name, leave):
    def save(number, frame):
        note(name, signal.Signals(number).name)
        time.sleep(3)
        print("saving", name)
        note(name, "whole")
        leave(1)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, save)

def fork_saver(name):
    if os.fork() == 0:
        handle(name, os._exit)
        note(f"ready-{name}", "")
        time.sleep(600)
    while not os.path.exists(f"ready-{name}"):
        time.sleep(0.01)

class Idle(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return os.getpid()

dist.init_process_group("gloo")
"""


def notes(folder, *names):
    return [(folder / name).read_text().split() for name in names]


@pytest.mark.parametrize("launcher", [NBDIST, TORCHRUN], ids=["nbdist", "torchrun"])
def test_when_a_peer_fails_a_rank_and_a_child_each_get_one_signal_and_time(tmp_path, launcher):
    """Rank 1 has no handler and ends at once, yet its child has one. Rank 2 fails, and its exit handler takes time."""
    write(
        tmp_path,
        HANDLERS
        + """
if rank == 0:
    handle("rank", sys.exit)
    atexit.register(note, "rank", "exit")
if rank == 1:
    fork_saver("child")
    batches = iter(torch.utils.data.DataLoader(Idle(), num_workers=1))
    note("pids", f"{os.getpid()} {next(batches).item()}")
dist.barrier()
if rank == 2:
    atexit.register(lambda: (time.sleep(2.5), note("failed", "exit")))
    raise ValueError("the cause")
time.sleep(600)
""",
    )
    with started(tmp_path, "--standalone", "--nproc-per-node", "3", "job.py", launcher=launcher) as process:
        wait_until((tmp_path / "rank").exists)
        wait_until(lambda: not any(map(is_alive, notes(tmp_path, "pids")[0])))
        assert notes(tmp_path, "rank") == [["SIGTERM"]]
        job = finish(process)
    assert job.returncode == 1 and "the cause" in job.stderr
    assert notes(tmp_path, "rank", "child", "failed") == [["SIGTERM", "whole", "exit"], ["SIGTERM", "whole"], ["exit"]]
    assert sorted(job.stdout.decode().splitlines()) == ["saving child", "saving rank"]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_hang_reaches_the_handlers_of_waiting_ranks_before_each_restart(tmp_path):
    """Rank 1's handler only sets a flag, so the rank goes on waiting, and has to be released."""
    write(
        tmp_path,
        HANDLERS
        + """
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
if attempt == "1":
    assert open("rank").read().split() == ["SIGTERM", "whole"]
    sys.exit(0)
if rank == 0:
    handle("rank", sys.exit)
else:
    signal.signal(signal.SIGTERM, lambda *_: note("flag", "SIGTERM"))
try:
    dist.recv(torch.ones(1), 1 - rank)
finally:
    note(f"finally-{rank}", "ran")
""",
    )
    job = launch(tmp_path, "--nproc-per-node", "2", "--max-restarts", "1", "--shutdown-timeout", "600", "job.py")
    assert job.returncode == 0 and "HangError" in job.stderr, job.stderr
    assert notes(tmp_path, "rank", "flag", "finally-1") == [["SIGTERM", "whole"], ["SIGTERM"], ["ran"]]


def test_a_time_out_gives_a_handler_one_signal_and_time(tmp_path):
    """The script imports no torch, so that its handler is in place long before the time-out."""
    script = HANDLERS.partition("class Idle")[0] + 'handle("rank", sys.exit)\natexit.register(note, "rank", "exit")\n'
    write(tmp_path, script + "time.sleep(600)", head="import os, sys, time\n")
    job = launch(tmp_path, "--timeout", "4", "job.py")
    assert job.returncode == 1, job.stderr
    assert notes(tmp_path, "rank") == [["SIGTERM", "whole", "exit"]]
    assert job.stdout == b"saving rank\n"


def test_a_waiting_rank_without_a_handler_gets_an_exception_and_a_deaf_child_is_killed_in_the_end(tmp_path):
    write(
        tmp_path,
        HANDLERS
        + """
if rank == 1:
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        note("pid", str(os.getpid()))
        time.sleep(600)
    while not (os.path.exists("pid") and os.path.exists("ready")):
        time.sleep(0.01)
    dist.barrier()
    raise ValueError("the cause")
import multiprocessing

def child():  # Python joins it at the rank's exit, so the rank's group needs the signal although the script is over
    handle("child", os._exit)
    note("ready", "")
    time.sleep(600)

multiprocessing.get_context("fork").Process(target=child).start()
try:
    work = dist.irecv(torch.ones(1), 1)
    dist.barrier()
    work.wait()
finally:
    note("finally", "ran")
""",
    )
    job = launch(tmp_path, "--nproc-per-node", "2", "--shutdown-timeout", "6", "job.py")
    assert job.returncode == 1 and "have 6 s to end" in job.stderr, job.stderr
    assert notes(tmp_path, "finally", "child") == [["ran"], ["SIGTERM", "whole"]]
    assert not is_alive(notes(tmp_path, "pid")[0][0])


@pytest.mark.parametrize(
    "signals",
    [[signal.SIGTERM, signal.SIGTERM], [signal.SIGKILL], [signal.SIGINT, signal.SIGKILL]],
    ids=lambda signals: "-".join(number.name for number in signals),
)
def test_a_launcher_that_is_signalled_or_killed_sends_one_signal_and_leaves_nothing(tmp_path, signals):
    """After SIGKILL it is the keeper's clean-up that ends the ranks."""
    write(
        tmp_path,
        HANDLERS
        + """
fork_saver("child")
handle("rank", sys.exit)
atexit.register(note, "rank", "exit")
note("ready", "")
time.sleep(600)
""",
    )
    with started(tmp_path, "job.py") as process:
        wait_until((tmp_path / "ready").exists)
        everything = psutil.Process(process.pid).children(recursive=True)
        for number in signals:
            os.kill(process.pid, number)
            wait_until((tmp_path / "rank").exists)
        wait_until(lambda: not any(is_alive(each.pid) for each in everything))
    first = "SIGINT" if signals[0] == signal.SIGINT else "SIGTERM"
    assert notes(tmp_path, "rank", "child") == [[first, "whole", "exit"], [first, "whole"]]


@pytest.mark.parametrize("who", ["the parent", "the keeper", "the launcher", "every process"])
def test_sigterm_that_does_not_come_through_the_command_reaches_a_handler_once(tmp_path, who):
    """A watchdog in a script signals its parent, and Slurm signals its step's task or every process."""
    write(
        tmp_path, HANDLERS + 'handle("rank", sys.exit)\nnote("ready", f"{os.getpid()} {os.getppid()}")\ntime.sleep(600)'
    )
    with started(tmp_path, "job.py") as process:
        wait_until(lambda: (tmp_path / "ready").exists() and notes(tmp_path, "ready")[0])
        rank, parent = map(int, notes(tmp_path, "ready")[0])
        everything = [process.pid, *(each.pid for each in psutil.Process(process.pid).children(recursive=True))]
        others = [pid for pid in everything if pid != rank]
        keeper, launcher = (each.pid for each in psutil.Process(parent).parents()[:2])
        alone = {"the parent": [parent], "the keeper": [keeper], "the launcher": [launcher]}
        for pid in alone.get(who, [rank, *others]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        job = finish(process)
        wait_until(lambda: not any(map(is_alive, everything)))
    assert job.returncode == 1 and notes(tmp_path, "rank") == [["SIGTERM", "whole"]]
    assert job.stdout == b"saving rank\n" and "Interrupted: SIGTERM ended the job" in job.stderr


def test_a_handler_runs_although_its_signal_did_not_wake_the_main_thread(tmp_path):
    """The mask sends the signal to another thread. One that comes just before a sleep has the same effect."""
    write(
        tmp_path,
        HANDLERS
        + """
handle("rank", sys.exit)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
dist.barrier()
if rank == 1:
    while not os.path.exists("asleep"):
        time.sleep(0.01)
    raise ValueError("the cause")
note("asleep", "")
time.sleep(600)
""",
    )
    job = launch(tmp_path, "--nproc-per-node", "2", "job.py")
    assert (job.returncode, job.stdout) == (1, b"saving rank\n") and "the cause" in job.stderr, job.stderr
    assert notes(tmp_path, "rank") == [["SIGTERM", "whole"]]
