"""A wait outside a collective is named, on the live board and in the report of the stop."""

import pytest

import nbdist
from nbdist._protocol.requests import Code
from support import PATIENCE, wait_until
from support.pools import Board

SET_UP = """
import filelock, subprocess, sys, threading, torch._inductor.cpp_builder
from datetime import timedelta
(taken := threading.Lock()).acquire()
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4
    def __getitem__(self, index):
        with taken:
            return index
store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
(held := filelock.FileLock(f"{folder}/{rank}.lock")).acquire()
child = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
"""
WAITS = [
    ("next(iter(torch.utils.data.DataLoader(Rows(), num_workers=1)))", ["DataLoader worker 0", "`with taken:`"]),
    ("store.get('weights')", ["the key 'weights' of a store"]),
    ("taken.acquire()", ["the lock `taken`"]),
    ("filelock.FileLock(f'{folder}/1.lock').acquire()", ["the lock file", ".lock"]),
    ("child.wait()", ["its child process", "input()"]),
    ("torch._inductor.cpp_builder.run_compile_cmd('sleep 1000', folder)", ["torch.compile to build its kernels"]),
]


@pytest.mark.parametrize("first", [0, 3])
def test_each_rank_is_said_to_wait_for_what_it_does(warm_pool, tmp_path, first):
    session, waits, board = warm_pool(3), (WAITS * 2)[first : first + 3], Board()
    session.push(folder=str(tmp_path))
    session.run(SET_UP, timeout=PATIENCE)
    cell = "\n".join(f"if rank == {rank}:\n    {line}" for rank, (line, _) in enumerate(waits))
    session.begin(Code(cell, ""), background=True, listen=lambda: board)

    def names_all(report):
        return all(word in " ".join(report.advice) for _, words in waits for word in words)

    wait_until(lambda: board.report and board.report.kind == "waiting" and names_all(board.report))
    session.interrupt()
    with pytest.raises(nbdist.Interrupted) as caught:
        session.wait()
    assert names_all(caught.value.report)
    wait_until(lambda: all(row.state == "idle" for row in session.status()))
    assert session.run("child.communicate(b'\\n'); store.set('a', 'b'); store.get('a')").results[1] == "b'b'"


def test_a_stores_time_out_still_holds(warm_pool):
    with pytest.raises(nbdist.RankError, match="DistStoreError: wait timeout after 50ms, keys: /a"):
        warm_pool(2).run("import datetime\ndist.HashStore().wait(['a'], datetime.timedelta(seconds=0.05))")


SLOW_ROWS = """
import ctypes, faulthandler, os, signal
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1
    def __getitem__(self, index):
        if rank == 0:
            faulthandler.unregister(signal.SIGURG)
            signal.signal(signal.SIGURG, lambda *_: os._exit(1))
            while True: "busy in Python"
        mutex, lock = ctypes.create_string_buffer(128), ctypes.CDLL(None).pthread_mutex_lock
        lock(mutex), lock(mutex)
loader = torch.utils.data.DataLoader(Rows(), num_workers=1)
if rank == 0: next(iter(loader))
else: next(iter(loader))  # on another line, since the report merges equal waits
"""


def test_only_a_worker_in_native_code_gets_the_signal_that_could_crash_one_in_python(warm_pool):
    session, board = warm_pool(2), Board()
    session.begin(Code(SLOW_ROWS, ""), background=True, listen=lambda: board)
    lines = ("busy in Python", "lock(mutex), lock(mutex)")
    wait_until(lambda: board.report and all(line in " ".join(board.report.advice) for line in lines))
    session.interrupt()
    with pytest.raises(nbdist.Interrupted):
        session.wait()
    session.restart()  # which ends the workers
