"""A process that has had no chance to answer a request for its stack is not forced to."""

import signal
import subprocess
import sys

import psutil
import pytest

from nbdist._process import stack_dumps
from support import wait_until

BUSY = """
import os, sys
from nbdist._process import stack_dumps
stack_dumps.answer_requests(os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT | os.O_APPEND))
print(flush=True)
while True: pass
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows pending signals")
def test_a_process_that_has_not_run_answers_the_request_itself(tmp_path):
    with subprocess.Popen([sys.executable, "-c", BUSY, dump := tmp_path / "dump"], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            wait_until(lambda: psutil.Process(child.pid).status() == psutil.STATUS_STOPPED)
            request = stack_dumps.StackRequest(child.pid, dump, now=0.0)
            assert request.poll(request.due) is None
            assert request.poll(request.due) == ()
            child.send_signal(signal.SIGCONT)
            wait_until(lambda: "in <module>" in dump.read_text())
        finally:
            child.kill()
    assert "in write_stack" in dump.read_text()
