"""The stop button at random moments of training. None may need a repair."""

import statistics
import time

import nbdist
from nbdist._protocol.requests import Code
from soak.faults import KINDS, ON_GPUS, SECONDS_UNTIL_A_STALL, SIZE, choose_trainer
from support import wait_until
from support.recovering import TRAINER

ROUNDS = 200


def run(chance, share):
    seconds = []
    with nbdist.start(SIZE, quiet=True, backend="nccl" if ON_GPUS else None) as session:
        session.run(TRAINER + "\ntrainers = {}")
        for number in range(round(ROUNDS * share)):
            kind = chance.choice(KINDS)
            choose_trainer(session, kind)
            job = session.begin(Code("going = True\ntrainer.train(10**6, pause=0.002)", "soak"))
            wait_until(lambda: len(session.ranks_that_define("going")) == SIZE)
            time.sleep(chance.random() / 10)
            pressed = time.monotonic()
            job.stop()
            try:
                job.result()
            except nbdist.Interrupted as error:
                seconds.append(time.monotonic() - pressed)
                story = error
            try:
                assert not story.report.commands, "it needs a repair"
                session.run("del going\ntrainer.check()", timeout=SECONDS_UNTIL_A_STALL)
            except (AssertionError, nbdist.DistributedError) as error:
                yield f"stop {number}, in {kind}: {error}\n{story}"
                session.run("trainers = {}\nglobals().pop('going', None)")
    print(f"{len(seconds)} stops: answered in {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s")
