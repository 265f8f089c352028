"""A stop at a random line that a step runs, in torch or in nbdist. Training must then go on to the right weights."""

import nbdist
from soak.faults import CATCH_UP, ON_GPUS, SECONDS_UNTIL_A_STALL
from support.recovering import TRAINER, obey

ROUNDS = 600
TRACING = """
import signal, sys
def traced_step(stop_at=None):
    "Take a step, and return each line that it ran, with the part of the step in which it did."
    lines, part = {}, "top"
    def trace(frame, event, argument):
        nonlocal part
        if frame.f_code.co_name == "_at":
            part = frame.f_locals["line"]
            return None
        line = (frame.f_code.co_filename, frame.f_lineno, part)
        if event == "line" and line not in lines:
            lines[line] = None
            if line == stop_at:
                signal.raise_signal(signal.SIGINT)
        return trace
    sys.settrace(trace)
    try:
        trainer.train(1)
    finally:
        sys.settrace(None)
    if stop_at and stop_at not in lines:  # a few lines run only in some steps
        signal.raise_signal(signal.SIGINT)
    return list(lines)
"""
NEW_TRAINER = "trainer = Trainer('amp')\ntrainer.train(2)"


def run(chance, share):
    with nbdist.start(2, quiet=True, backend="nccl" if ON_GPUS else None) as session:
        _set_up(session)
        session.run(NEW_TRAINER + "\nlines = traced_step()")
        lines = [line for line in session.pull("lines")[0] if "/torch/" in line[0] or "/nbdist/" in line[0]]
        chosen = chance.sample(lines, round(ROUNDS * share))
        for line in chosen:
            try:
                _one_round(session, line, peer_stops=chance.random() < 0.5)
            except (AssertionError, nbdist.DistributedError) as error:
                yield f"a stop at {line}: {error}"
                session.restart()
                _set_up(session)
    print(f"stops at {len(chosen)} of {len(lines)} lines")


def _set_up(session):
    session.run(TRAINER + TRACING)


def _one_round(session, line, peer_stops):
    """Rank 0 is stopped, since it wins a tie for the soundest. Its peer ends just before that part, or trains on."""
    session.run(NEW_TRAINER, timeout=SECONDS_UNTIL_A_STALL)
    fault = (1, line[2], 0, "raise") if peer_stops else None
    cell = f"traced_step({line}) if rank == 0 else None\ntrainer.train(10**6, {fault}, pause=0.01)"
    try:
        session.run(cell, timeout=SECONDS_UNTIL_A_STALL)
    except nbdist.DistributedError as error:
        report = error.report
    assert report.seconds < SECONDS_UNTIL_A_STALL, "only the time-out ended the cell"
    obey(session, report)
    session.run(CATCH_UP + "trainer.train(3)\ntrainer.check()", timeout=SECONDS_UNTIL_A_STALL)
