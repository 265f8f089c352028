"""What a rank swallows reaches the pool's log, and nothing else."""

from support import wait_until
from support.pools import log_of

SWALLOWS = """
import logging, os, signal, threading
from nbdist._process import log
logging.basicConfig(level=logging.DEBUG, force=True)

def in_a_step():
    with log.swallowing("work in a step"):
        raise ValueError("confidential")

for _ in range(1000):
    in_a_step()
thread = threading.Thread(target=log.logger.error, args=["Could not work in a thread"])
thread.start()
thread.join()
signal.signal(signal.SIGUSR1, lambda *_: log.logger.error("Could not work in a handler"))
signal.raise_signal(signal.SIGUSR1)
child = os.fork()
if child == 0:
    log.logger.error("Could not work in a child")
    os._exit(0)
_ = os.waitpid(child, 0)
"""


def test_a_rank_logs_from_steps_threads_handlers_and_children(pool):
    session = pool(2)
    result = session.run(SWALLOWS, ranks=1)
    wait_until(lambda: "rank 1: Could not work in a child" in log_of(session))
    text = log_of(session)
    assert text.count("rank 1: Could not work in a step: ValueError at ") == 4
    assert "rank 1: Could not work in a thread" in text
    assert "rank 1: Could not work in a handler" in text
    assert "confidential" not in text
    assert "Could not" not in f"{result.stdout}{result.stderr}"
