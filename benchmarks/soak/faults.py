"""Faults at random moments of training, all in one pool. After each, only the report's commands are run."""

import collections
import os
import time

import psutil

import nbdist
from nbdist._launch.placement import visible_devices
from nbdist._machine.survey import survey_host
from nbdist._protocol.report_text import stack_text
from nbdist._protocol.requests import Code
from support import wait_until
from support.recovering import LINES, REPLICATED, SHARDED, TRAINER, obey

ON_GPUS = bool(visible_devices(survey_host(), os.environ))
ROUNDS, SIZE = (200, 4) if ON_GPUS else (500, 3)
SECONDS_UNTIL_A_STALL = 30
KINDS = ("ddp", "amp", "by hand", *SHARDED, *["mesh"] * ON_GPUS)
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
# A second press of stop may come between an optimizer's step and its scheduler's, on every rank.
CATCH_UP = """
state = getattr(trainer.optimizer, "optim", trainer.optimizer).state.values()
dist.all_reduce(taken := torch.tensor(max((int(each["step"]) for each in state), default=0)), dist.ReduceOp.MAX)
if taken > trainer.steps: trainer.schedule.step()
"""


def run(chance, share):
    seen, workloads = collections.Counter(), collections.Counter()
    with nbdist.start(SIZE, quiet=True, frozen_timeout=0.5, backend="nccl" if ON_GPUS else None) as session:
        print(session.description)
        _set_up(session)
        for number in range(round(ROUNDS * share)):
            kind, fault, victim = chance.choice(KINDS), chance.choice(list(VERDICTS)), chance.randrange(SIZE)
            moment, delay = (chance.choice(LINES), chance.randrange(4)), chance.random()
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
    busy = (entry for entry in session.stacks() if entry.frames)
    return "\n".join(f"rank {entry.rank} is at:\n{stack_text(entry.frames)}" for entry in busy)


def _set_up(session):
    session.run(TRAINER + "\ntrainers = {}")


def choose_trainer(session, kind):
    """Each goes through several faults, but not so many steps that rounding errors add up."""
    session.run(
        f"if {kind!r} not in trainers or trainers[{kind!r}].steps > 20:\n"
        f"    trainers[{kind!r}] = Trainer({kind!r})\n"
        f"    trainers[{kind!r}].train(1)\n"
        f"trainer = trainers[{kind!r}]",
        timeout=10 * SECONDS_UNTIL_A_STALL,
    )


def _one_round(session, kind, fault, victim, moment, delay):
    choose_trainer(session, kind)
    save_every = None if kind in REPLICATED else session.save("trainer") and 1
    processes = [psutil.Process(pid) for pid in _pids(session)]
    injected = fault in ("exception", "mismatch", "missing") or "healing" in fault
    cell = f"trainer.train(10**6, {(victim, *moment, fault) if injected else None}, pause=0.01)"
    log = open(session._connection.place.log_file)  # noqa: SIM115
    log.seek(0, os.SEEK_END)
    job = session.begin(Code(cell, "soak", save_every=save_every), timeout=SECONDS_UNTIL_A_STALL)
    with log:
        while "healing" in fault and not ("healing begins" in log.read() or job.done):
            time.sleep(0.001)
    time.sleep(delay * (0.02 if injected else 0.3))
    killed = {(victim + ("healing" in fault)) % SIZE} if "SIGKILL" in fault else set()
    for rank in killed:
        processes[rank].kill()
    if "interrupt" in fault:
        job.stop()
    if fault == "double interrupt":
        time.sleep(delay / 50)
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
        wait_until(lambda: session.stacks()[victim].state == "idle", SECONDS_UNTIL_A_STALL)
    if killed:
        _notice_the_death(session, killed, processes)
    survivors = set(range(SIZE)) - killed
    pids = _pids(session)
    assert all(pids[rank] == processes[rank].pid for rank in survivors), f"a rank was lost: {story}"
    try:
        session.run("")  # a healing that was put off ends here, with a report of its own if there is work to do
    except nbdist.RankError as error:
        report = error.report
    try:
        _get_back(session, kind, report, killed)
        session.run(CATCH_UP * (fault in ("double interrupt", "SIGSTOP")), timeout=SECONDS_UNTIL_A_STALL)
        session.run("trainer.check()\ntrainer.train(2)\ntrainer.check()", timeout=SECONDS_UNTIL_A_STALL)
    except nbdist.DistributedError as error:
        raise AssertionError(f"{error}\nThat came after: {nbdist.DistributedError(report)}") from None


def _pids(session):
    return [row.pid for row in session.status()]


def _get_back(session, kind, report, killed):
    if not killed:
        obey(session, report)
        return
    text = session.recover()
    assert not any(
        f"`trainers[{each!r}]" in text.partition("lacks")[2].partition("Not checked")[0] for each in REPLICATED
    ), text
    session.run(f"trainers = {{kind: trainers[kind] for kind in {REPLICATED} if kind in trainers}}")
    if kind not in REPLICATED:  # as the report says: build it again, and restore
        session.run(f"trainer = trainers[{kind!r}] = Trainer({kind!r})", timeout=10 * SECONDS_UNTIL_A_STALL)
        session.restore()


def _notice_the_death(session, killed, processes):
    """One that came after the healing is reported by the next cell."""
    (rank,) = killed
    wait_until(lambda: (row := session.status()[rank]).state == "dead" or row.pid != processes[rank].pid)
    if session.status()[rank].state == "dead":
        try:
            session.run("")
        except nbdist.RankDiedError as error:
            assert error.report.blame == [rank], f"wrong blame: {error}"
        else:
            raise AssertionError("a death went unreported")
