"""Random cells that can finish, while other work overloads the cores."""

import nbdist
from nbdist._protocol.listener import Listener
from nbdist._protocol.requests import Code
from support import busy_cores
from support.simulation import sound_programs

ROUNDS = 2000
GROUPS = [(0, 1, 2, 3), (0, 1), (1, 2, 3)]
SET_UP = f"""
import time
groups = [dist.new_group(list(members)) for members in {GROUPS}]
def play(steps):
    later = []
    for name, channel, members, peer, pause, asynchronous in steps:
        time.sleep(pause)
        value = torch.tensor([rank + 1.0])
        if peer is None:
            group = groups[int(channel[1:])]
            arguments = [] if name == "barrier" else [value]
            work = getattr(dist, name)(*arguments, group=group, async_op=True)
            expected = rank + 1 if name == "barrier" else sum(members) + len(members)
        else:
            work = (dist.isend if name == "send" else dist.irecv)(value, peer, tag=int(channel[-1]))
            expected = members[0] + 1
        later.append((work, value, expected))
        if not asynchronous:
            work.wait()
    for work, value, expected in later:
        work.wait()
        assert value.item() == expected
"""


class Alarms(Listener):
    """Also those that are shown and then withdrawn."""

    def __init__(self):
        self.reports = []
        self.looks = 0

    def update(self, report):
        self.looks += 1
        self.reports += [report] if report.is_fault else []


def run(chance, share):
    rounds, alarms = round(ROUNDS * share), Alarms()
    with nbdist.start(len(GROUPS[0]), quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as session, busy_cores(4):
        session.run(SET_UP)
        for number in range(rounds):
            steps = [[_step(chance, call) for call in program] for program in sound_programs(chance, GROUPS)]
            try:
                session.begin(Code(f"play({steps}[rank])", "soak"), timeout=60, listen=lambda: alarms).result()
            except nbdist.DistributedError as error:
                alarms.reports.append(error.report)
            while alarms.reports:
                yield f"cell {number}: {nbdist.DistributedError(alarms.reports.pop())}"
    print(f"{rounds} healthy cells, judged {alarms.looks} times while they ran")


def _step(chance, call):
    pause = chance.choices((0, 0.005, 0.35), (85, 13, 2))[0]
    return call.name, call.channel, call.members, call.peer, pause, chance.random() < 0.3
