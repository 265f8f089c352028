"""Faults at random moments of training, all in one pool."""

import collections
import os
import time
from pathlib import Path

import psutil

import nbdist
from nbdist._launch.placement import visible_devices
from nbdist._machine.survey import survey_host
from nbdist._protocol.report_text import stack_text
from nbdist._protocol.requests import Code
from support import wait_until

ON_GPUS = bool(visible_devices(survey_host(), os.environ))
ROUNDS, SIZE = (200, 4) if ON_GPUS else (500, 3)
SECONDS_UNTIL_A_STALL = 30
KINDS = ("ddp", "amp", "fsdp", "pipeline", *["mesh"] * ON_GPUS)
VERDICTS = {
    "exception": {"error"},
    "mismatch": {"mismatch", "deadlock"},  # the others may be in another group, or in a send
    "missing": {"missing"},
    "interrupt": {"interrupted"},
    "double interrupt": {"interrupted"},
    "SIGKILL": {"died"},
    "SIGSTOP": {"frozen"},
    "SIGKILL while healing": {"error", "died"},
    "interrupt while healing": {"error", "interrupted"},
}
SET_UP = (Path(__file__).parent / "training.py").read_text() + f"\nruns = {{kind: Training(kind) for kind in {KINDS}}}"


def run(chance, share):
    seen, workloads = collections.Counter(), collections.Counter()
    with nbdist.start(SIZE, quiet=True, frozen_timeout=0.5, backend="nccl" if ON_GPUS else None) as session:
        print(session.description)
        _set_up(session)
        for number in range(round(ROUNDS * share)):
            kind, fault, victim = chance.choice(KINDS), chance.choice(list(VERDICTS)), chance.randrange(SIZE)
            moment, delay = chance.randint(1, 60), chance.random()
            seen[fault] += 1
            workloads[kind] += 1
            try:
                _one_round(session, kind, fault, victim, moment, delay)
            except (AssertionError, nbdist.DistributedError) as error:
                yield f"round {number}: {fault} of rank {victim} in {kind}, at {moment}: {error}\n{_stacks(session)}"
                session.restart()
                _set_up(session)
    print(f"{seen.total()} faults: {dict(seen)}, in {dict(workloads)}")


def _stacks(session):
    busy = (entry for entry in session.stacks() if entry.stack)
    return "\n".join(f"rank {entry.rank} is at:\n{stack_text(entry.stack)}" for entry in busy)


def _set_up(session):
    session.run(SET_UP + "\nfor each in runs.values(): each.train()", timeout=10 * SECONDS_UNTIL_A_STALL)


def _one_round(session, kind, fault, victim, moment, delay):
    members = session._pool.members
    processes = [psutil.Process(member.pid) for member in members]
    injected = fault in ("exception", "mismatch", "missing") or "healing" in fault
    cell = f"runs[{kind!r}].train_until({victim if injected else None}, {moment}, {fault!r})"
    job = session.begin(Code(cell, "soak"), timeout=SECONDS_UNTIL_A_STALL)
    if "healing" in fault:
        while not (session._pool.needs_healing or job.done):
            time.sleep(0.001)
    time.sleep(delay * (0.02 if injected else 0.3))
    killed = {(victim + ("healing" in fault)) % SIZE} if "SIGKILL" in fault else set()
    for rank in killed:
        processes[rank].kill()
    if "interrupt" in fault:
        job.stop()
    if fault == "double interrupt":
        time.sleep(moment / 1000)
        job.stop()
    if fault == "SIGSTOP":
        processes[victim].suspend()
    try:
        report = job.result().report
    except nbdist.DistributedError as error:
        report = error.report
    except KeyboardInterrupt:  # stopped before it was sent
        return
    finally:
        if fault == "SIGSTOP":
            processes[victim].resume()
    story = nbdist.DistributedError(report)
    assert report.kind in VERDICTS[fault], f"wrong verdict: {story}"
    assert report.seconds < SECONDS_UNTIL_A_STALL, f"only the time-out ended the cell: {story}"
    if report.kind in ("mismatch", "deadlock"):
        assert victim in report.blame, f"wrong blame: {story}"
    elif report.kind != "interrupted":
        assert set(report.blame) - killed == {victim} - killed, f"wrong blame: {story}"
    if fault == "SIGSTOP":
        wait_until(lambda: members[victim].state == "idle", SECONDS_UNTIL_A_STALL)
    if killed:
        _notice_the_death(session, killed, processes)
    survivors = set(range(SIZE)) - killed
    assert all(members[rank].pid == processes[rank].pid for rank in survivors), f"a rank was lost: {story}"
    session.run("for each in runs.values(): each.check()", survivors, SECONDS_UNTIL_A_STALL)
    if killed:
        session.run("runs = None\ndist.destroy_process_group()", timeout=SECONDS_UNTIL_A_STALL)
        _set_up(session)
    session.run(f"runs[{kind!r}].train()\nruns[{kind!r}].check([STEPS])", timeout=SECONDS_UNTIL_A_STALL)


def _notice_the_death(session, killed, processes):
    """One that came after the healing is reported by the next cell."""
    (rank,), members = killed, session._pool.members
    wait_until(lambda: members[rank].death or members[rank].pid != processes[rank].pid)
    if members[rank].death:
        try:
            session.run("")
        except nbdist.RankDiedError as error:
            assert error.report.blame == [rank], f"wrong blame: {error}"
        else:
            raise AssertionError("a death went unreported")
