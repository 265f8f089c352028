"""One command on each of two nodes, beside torchrun. The nodes are network namespaces, so this needs root."""

import contextlib
import re
import resource
import tempfile
import time
from pathlib import Path

from clusters.lab import ADDRESSES, WORKERS, Lab
from support.nodes import Cluster
from support.scripts import NBDIST, TORCHRUN

FIRST_ALL_REDUCE = """
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(time.time())
while sys.argv[1] == "train":
    dist.all_reduce(torch.ones(1))
    time.sleep(0.01)
dist.destroy_process_group()
"""


def cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def start(rounds):
    with contextlib.ExitStack() as stack:
        lab = Lab(stack)
        cluster = stack.enter_context(Cluster(lab, Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        cluster.write(FIRST_ALL_REDUCE)

        def both(launcher, per_node, work):
            words = ("--master-addr", ADDRESSES["gpu1"], "--nproc-per-node", str(per_node), "job.py", work)
            settings = {"launcher": launcher, "GLOO_SOCKET_IFNAME": "data0"}
            return [cluster.static(host, number, *words, **settings) for number, host in enumerate(WORKERS)]

        for _ in range(rounds):
            for per_node in (1, 4):
                for who, launcher in (("nbdist", NBDIST), ("torchrun", TORCHRUN)):
                    cpu_before = cpu_seconds()
                    began = time.time()
                    nodes = both(launcher, per_node, "end")
                    assert [node.status() for node in nodes] == [0, 0], nodes[0].err
                    first = float(re.match(r"\d+\.\d{1,6}", nodes[0].out)[0])  # the ranks' lines may be mixed
                    yield f"2 nodes of {per_node}: to the first all_reduce", "s", who, first - began
                    yield f"2 nodes of {per_node}: CPU time until the exit", "s", who, cpu_seconds() - cpu_before
            for victim, role in enumerate(("the leader", "the other node")):
                for fault in ("is killed", "is cut off"):
                    nodes = both(NBDIST, 1, "train")
                    nodes[1 - victim].await_text(".")
                    with contextlib.ExitStack() as outage:
                        if fault == "is killed":
                            lab.kill_everything_on(WORKERS[victim])
                        else:
                            outage.enter_context(lab.outage(WORKERS[victim]))
                        began = time.time()
                        assert nodes[1 - victim].status() == 1
                        yield f"2 nodes: to the exit of one, when {role} {fault}", "s", "nbdist", time.time() - began
                        nodes[victim].status()
