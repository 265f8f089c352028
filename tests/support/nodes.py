"""Starts the several commands of a batch job, each with a log of its own."""

import contextlib
import socket
import subprocess
import sys

from support import PATIENCE, wait_until
from support.scripts import NBDIST, started, write

WRAP = ("-m", "nbdist", "wrap")
SECRET = "a secret for the tests' nodes"

# It prints the same losses under any launcher. A file named as its first argument holds it up before the last step.
TRAINING = """
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(rank)
for step in range(3):
    while step == 2 and sys.argv[1:] and os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    sys.stdout.write(f"rank {rank} step {step} loss {loss.item().hex()}\\n")
dist.destroy_process_group()
"""


class Node:
    def __init__(self, process, folder, name):
        self.process = process
        self._files = folder / f"{name}.out", folder / f"{name}.err"

    @property
    def out(self):
        return self._files[0].read_text()

    @property
    def err(self):
        return self._files[1].read_text()

    def await_text(self, text):
        wait_until(lambda: text in self.out + self.err or self.process.poll() is not None)
        assert text in self.out + self.err, self.err

    def status(self):
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            print(self.err, file=sys.stderr)
            raise


class Nodes(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._count = 0

    def port(self):
        """Reserve a port. A server can bind it by its number, but the system gives it to nobody else."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return str(holder.getsockname()[1])

    def start(self, *words, launcher=NBDIST, folder=None, **env):
        self._count += 1
        name = f"node-{self._count}"
        with open(self.folder / f"{name}.out", "w") as out, open(self.folder / f"{name}.err", "w") as err:
            command = started(folder or self.folder, *words, launcher=launcher, env=env, stdout=out, stderr=err)
            return Node(self.enter_context(command), self.folder, name)


class Cluster(Nodes):
    """On the hosts of a `Lab`, each with its own working folder and home."""

    def __init__(self, lab, folder):
        super().__init__(folder)
        self.lab = lab

    def write(self, code, **settings):
        for host in self.lab.hosts:
            write(self.folder, code, f"{host}/job.py", **settings)

    def on(self, host, *words, launcher=NBDIST, **env):
        inside = self.lab.hosts[host].inside("env", "-C", self.folder / host, *launcher)
        own = {"TMPDIR": str(self.lab.scratch(host)), "XDG_STATE_HOME": str(self.folder / host / "state")}
        return self.start(*words, launcher=inside, **{"NBDIST_SECRET": SECRET, **own, **env})

    def static(self, host, number, *words, size=2, **settings):
        place = ("--nnodes", str(size), "--node-rank", str(number), "--master-addr", "gpu1")
        return self.on(host, *place, *words, **settings)
