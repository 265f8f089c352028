"""Batch jobs under a real Slurm: its signals, and looking inside from the login node, which shares only a home."""

import json
import shlex
import sys

import pytest

from support import wait_until
from support.scripts import NBDIST, write

RUN = shlex.join(NBDIST)
ONE_NODE = f"srun {RUN} --nproc-per-node 2"
TWO_NODES = f"srun {RUN} --nnodes 2 --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint gpu1"
STALL = """
import signal

def save(number, frame):
    time.sleep(4)
    print("saved", rank)
    sys.exit(1)

dist.init_process_group("gloo")
signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"warned %d\\n" % rank))
if rank == 1:
    signal.signal(signal.SIGTERM, save)
    shard = 17
    time.sleep(600)
dist.all_reduce(torch.ones(1))
"""
BUILD = """%%distributed
import time
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.0)
"""
TRAIN = """%%distributed --save-every 1000000
print("begun")
while True:
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    time.sleep(0.01)
"""


class Login:
    def __init__(self, lab, slurm_env, folder):
        self.folder = folder
        self.env = {**lab.env, **slurm_env, "XDG_STATE_HOME": str(folder / "state")}
        self.job = None
        self._host = lab.login

    def run(self, command, **env):
        return self._host.run(f"cd {self.folder}; {command}", **{**self.env, **env}).strip()

    def nbdist(self, words, **env):
        return self.run(f"{sys.executable} -m nbdist {words} 2>&1 || true", **env)

    def sbatch(self, command, nodes=1):
        private_tmp = "unshare --mount sh -c 'mount -t tmpfs tmpfs /mnt && TMPDIR=/mnt exec \"$@\"' -"
        command = command.replace(RUN, f"{private_tmp} {RUN}")
        self.job = self.run(f"sbatch --parsable -N {nodes} -o log --wrap {shlex.quote(command)}")
        wait_until((self.folder / "log").exists)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def await_the_end(self):
        wait_until(lambda: not self.run("squeue -h"))


@pytest.fixture
def login(lab, slurm_env, tmp_path):
    login = Login(lab, slurm_env, tmp_path)
    yield login
    if login.job:
        login.run(f"scancel {login.job}")
    login.await_the_end()
    lab.await_nothing_left()


@pytest.mark.parametrize(("command", "nodes"), [(ONE_NODE, 1), (TWO_NODES, 2)], ids=["one node", "two nodes"])
def test_a_stalled_job_is_seen_from_the_login_node_and_gets_each_signal_once(login, command, nodes):
    write(login.folder, STALL)
    login.sbatch(f"{command} --report report.json job.py", nodes)
    wait_until(lambda: login.log.count("in all_reduce #1 for rank 1") >= nodes)
    assert "in all_reduce #1 for rank 1" in login.nbdist(f"status {login.job}")
    peek = "import nbdist; print(nbdist.attach(quiet=True).peek('shard', 1))"
    assert login.run(f"{sys.executable} -c {shlex.quote(peek)}") == "17"
    login.run("mkdir -m 700 stranger; cp -rp state/nbdist stranger; rm stranger/nbdist/secret")
    assert "another secret" in login.nbdist("status", XDG_STATE_HOME=str(login.folder / "stranger"))

    login.run(f"scancel --signal=USR1 {login.job}")
    wait_until(lambda: "warned 0" in login.log and "warned 1" in login.log)
    login.run(f"scancel --signal=TERM {login.job}")
    login.await_the_end()
    assert login.log.count("warned") == 2 and login.log.count("saved 1") == 1, login.log
    assert login.log.count("nbdist: SIGTERM ended the job") == nodes, login.log
    report = json.loads((login.folder / "report.json").read_text())
    assert (report["kind"], report["blame"], report["causes"]) == ("interrupted", [1], [])
    assert "no running job" in login.nbdist("status")


@pytest.mark.parametrize(("command", "nodes"), [(f"{RUN} -n 2", 1), (TWO_NODES, 2)], ids=["one node", "two nodes"])
def test_a_failed_job_is_kept_for_the_debugger_and_its_entry_goes_with_its_slurm_job(lab, login, command, nodes):
    write(login.folder, "def step(secret):\n    return secret // (1 - rank)\n\nstep(42)")
    login.sbatch(f"{command} --keep exp1 job.py", nodes)
    wait_until(lambda: "keeps its allocation" in login.log)
    with lab.notebook(login.folder, **login.env) as notebook:
        assert "Attached to exp1" in notebook.run("%dist_attach exp1").text
        assert "1042" in notebook.run("%dist_debug", answers=["p secret + 1000", "c"]).text
    entry = login.folder / "state/nbdist/pools/exp1.json"
    as_after_sigkill = entry.read_text()
    assert "has been shut down" in login.nbdist("stop exp1")
    login.await_the_end()
    entry.write_text(as_after_sigkill)
    assert f"its Slurm job, {login.job}, has ended" in login.nbdist("status exp1")
    assert not entry.exists()


def test_a_notebook_s_cell_saves_once_more_at_the_warning_and_again_when_its_job_is_cancelled(lab, login):
    def saves():
        return {path.parent.name for path in login.folder.glob("saves/*/save.json")}

    with lab.notebook(login.folder, **login.env) as notebook:
        notebook.run('%dist_init --slurm "-N 2" -n 2')
        login.job = login.run("squeue -h -o %i")
        notebook.run(BUILD)
        notebook.run("%dist_save --to saves")
        first = saves()
        cell = notebook.submit(TRAIN)
        notebook.until(lambda: "begun" in cell.text)
        login.run(f"scancel --signal=USR1 {login.job}")
        notebook.until(lambda: "Saved" in cell.text)
        second = saves() - first
        login.run(f"scancel {login.job}")
        notebook.finish(cell)
        assert f"Slurm job {login.job} was cancelled" in cell.text
        assert len(second) == len(saves() - first - second) == 1, cell.text
