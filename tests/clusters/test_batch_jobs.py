"""One command on each node: in network namespaces without ssh or a shared folder, and through a real Slurm."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from clusters.lab import ADDRESSES, WORKERS
from support import wait_until
from support.nodes import SECRET, TRAINING, Cluster
from support.scripts import TORCHRUN, write

PLAIN = "import os, sys, time\nrank = int(os.environ['RANK'])\n"
WAITING = """
print("began", os.environ["TORCHELASTIC_RESTART_COUNT"])
while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(1)
"""

# Garbage, a frame that claims to be huge, pickles without the keys and with others, and then a flood that stays.
STRANGER = """
import os, pickle, resource, socket, sys, zmq
class Trap:
    def __reduce__(self):
        return open, (sys.argv[2], "w")
greeting = b"\\xff" + bytes(8) + b"\\x7f\\x03\\x01" + b"CURVE".ljust(52, b"\\0")
for data in (os.urandom(100_000), pickle.dumps(Trap()), greeting + b"\\x06" + (1 << 40).to_bytes(8, "big"), b""):
    with socket.create_connection((sys.argv[1], 29500)) as connection:
        connection.send(data)
context = zmq.Context()
dealers = [context.socket(zmq.DEALER) for _ in range(2)]
dealers[1].curve_publickey, dealers[1].curve_secretkey = zmq.curve_keypair()
dealers[1].curve_serverkey = zmq.curve_keypair()[0]
for dealer in dealers:
    dealer.connect(f"tcp://{sys.argv[1]}:29500")
    dealer.send(pickle.dumps(Trap()), zmq.NOBLOCK)
resource.setrlimit(resource.RLIMIT_NOFILE, (4096, 4096))
flood = [socket.create_connection((sys.argv[1], 29500)) for _ in range(2000)]
print("flooding", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture
def cluster(lab, tmp_path):
    with Cluster(lab, tmp_path) as cluster:
        yield cluster
    lab.await_nothing_left(ADDRESSES.keys() - {"login"})


def test_the_losses_are_torchruns_although_strangers_call(lab, cluster, tmp_path):
    cluster.write(TRAINING)
    # torchrun needs help: it gives the ranks its host's name, which resolves to loopback here.
    by_address = ("--master-addr", ADDRESSES["gpu1"], "job.py")
    theirs = [
        cluster.static(h, n, *by_address, launcher=TORCHRUN, GLOO_SOCKET_IFNAME="data0") for n, h in enumerate(WORKERS)
    ]
    assert [node.status() for node in theirs] == [0, 0], theirs[0].err

    (hold := tmp_path / "hold").touch()
    first = cluster.static("gpu1", 0, "job.py", str(hold))
    wait_until(lambda: "0.0.0.0:29500" in lab.hosts["gpu1"].listening())
    command = lab.login.inside(sys.executable, "-c", STRANGER, ADDRESSES["gpu1"], tmp_path / "trap")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        assert stranger.stdout.readline() == b"flooding\n"
        with lab.capture() as packets:
            second = cluster.static("gpu2", 1, "job.py", str(hold), "a private argument")
            second.await_text("step 1")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        assert stranger.stdout.readline() == b"flooding\n"
        hold.unlink()
        assert (first.status(), second.status()) == (0, 0), first.err
    assert [first.out, second.out] == [node.out for node in theirs]
    assert "rank 1 step 2 loss" in second.out
    assert not (tmp_path / "trap").exists()
    assert b"CURVE" in packets
    assert not any(text.encode() in packets for text in (SECRET, "a private argument", "rank 1 step"))


def test_nodes_wait_for_a_name_and_for_each_other_and_say_so(lab, cluster):
    cluster.write("print(rank, os.environ['GROUP_WORLD_SIZE'])", head=PLAIN)
    words = ("--nnodes", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", "late-name", "job.py")
    started = {host: cluster.on(host, *words) for host in WORKERS}
    for node in started.values():
        node.await_text("the name late-name does not resolve")
    for host in ADDRESSES:
        with open(lab.folder / f"hosts-{host}", "a") as names:
            names.write(f"{ADDRESSES['gpu2']} late-name\n")
    without_secret = cluster.on("login", *words, NBDIST_SECRET=None)
    assert without_secret.status() == 1
    assert "NBDIST_SECRET" in without_secret.err
    for node in started.values():
        node.await_text("2 of 3 nodes have come: gpu2, gpu1. Missing: 1 more")
    assert "NBDIST_SECRET" in started["gpu2"].err
    started["login"] = cluster.on("login", *words)
    ends = {host: (node.status(), node.out) for host, node in started.items()}
    assert ends == {"gpu2": (0, "0 3\n"), "gpu1": (0, "1 3\n"), "login": (0, "2 3\n")}


BREAKS_A_PATTERN_TWICE = """
dist.init_process_group("gloo")
for last in (3, 3 + rank):
    for size in [2] * 20 + [last]:
        dist.all_reduce(torch.ones(size))
    print("agreed", flush=True)
"""


def test_a_broken_pattern_is_compared_across_nodes(cluster):
    cluster.write(BREAKS_A_PATTERN_TWICE)
    nodes = [cluster.static(host, number, "job.py") for number, host in enumerate(("gpu1", "gpu2"))]
    for node in nodes:
        assert (node.status(), node.out) == (1, "agreed\n"), node.err
        assert "the ranks disagree on all_reduce #42" in node.err


def test_a_second_node_0_on_another_machine_is_found(cluster):
    cluster.write("")
    for node in [cluster.static(host, 0, "job.py") for host in reversed(WORKERS)]:
        assert node.status() == 1
        assert "two nodes have the node rank 0: one on gpu1, and one on gpu2" in node.err


def has_keeper(lab, host):
    return any(lab.scratch(host).glob("nbdist-*/*.log"))


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("stage", ["gathering", "starting", "running"])
def test_a_killed_node_ends_the_other_which_names_it(lab, cluster, stage, victim):
    cluster.write(WAITING, head=PLAIN)
    size = 3 if stage == "gathering" else 2
    both = [cluster.static(host, number, "job.py", size=size) for number, host in enumerate(WORKERS)]
    if stage == "starting":
        wait_until(lambda: has_keeper(lab, "gpu2"))
    else:
        both[1].await_text("Missing: node 2" if stage == "gathering" else "began")
    lab.kill_everything_on(WORKERS[victim])
    survivor = both[1 - victim]
    assert survivor.status() == 1
    assert re.search(rf"node {victim} \({WORKERS[victim]}\)[^.]* (has left|has dropped out)", survivor.err), (
        survivor.err
    )


def test_nodes_that_are_cut_off_from_each_other_both_end(lab, cluster):
    cluster.write(WAITING, head=PLAIN)
    both = [cluster.static(host, number, "--host-timeout", "2", "job.py") for number, host in enumerate(WORKERS)]
    both[1].await_text("began")
    with lab.outage("gpu2"):
        assert [node.status() for node in both] == [1, 1]
    assert "node 1 (gpu2)" in both[0].err
    assert "node 0 (gpu1)" in both[1].err


def test_another_node_takes_a_killed_ones_place(lab, cluster):
    cluster.write(WAITING, head=PLAIN)
    first, second = [cluster.static(host, n, "--max-restarts", "1", "job.py") for n, host in enumerate(WORKERS)]
    first.await_text("began")
    second.await_text("began")
    lab.kill_everything_on("gpu2")
    first.await_text("starting again")
    assert "node 1 (gpu2)" in first.err
    third = cluster.static("login", 1, "--max-restarts", "1", "job.py")
    assert (first.status(), first.out, third.status(), third.out) == (0, "began 0\nbegan 1\n", 0, "began 1\n")


# Slurm, with a shared home and so without NBDIST_SECRET


@pytest.fixture
def slurm(lab, slurm_env, tmp_path):
    def run(command):
        path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
        env = {**slurm_env, **lab.env, "PATH": path, "TMPDIR": str(lab.scratch("gpu1"))}
        return lab.login.run(f"cd {shlex.quote(str(tmp_path))}; {command}", **env).strip()

    yield run
    run("scancel --user root")
    wait_until(lambda: not run("squeue -h"))
    lab.await_nothing_left()


def test_the_sbatch_script_of_the_docs_trains_and_takes_signals(slurm, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "batch-jobs.md").read_text()
    (tmp_path / "job.sbatch").write_text(re.search(r"```sh\n(#!/bin/bash\n.*?)```", page, re.DOTALL)[1])
    code = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: print(rank, "warned"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(rank, "saved")))
    dist.init_process_group("gloo")
    dist.barrier()
    print(rank, "ready")
    time.sleep(600)
    """
    write(tmp_path, code, "train.py")
    job = slurm("sbatch --parsable --output job.log job.sbatch")
    log = tmp_path / "job.log"
    wait_until(lambda: (log.exists() and log.read_text().count("ready") == 4) or not slurm("squeue -h"))
    slurm(f"scancel --signal USR1 {job}")
    wait_until(lambda: log.read_text().count("warned") >= 4 or not slurm("squeue -h"))
    slurm(f"scancel --signal TERM {job}")
    wait_until(lambda: not slurm("squeue -h"))
    said = re.findall(r"^\d (?:ready|warned|saved)$", log.read_text(), re.MULTILINE)
    assert sorted(said) == [f"{rank} {word}" for rank in range(4) for word in ("ready", "saved", "warned")], (
        log.read_text()
    )
    assert "SIGTERM" in log.read_text()


def test_lightning_under_bare_srun_is_told_of_its_hang(slurm, tmp_path):
    code = """
    from lightning.fabric import Fabric
    fabric = Fabric(accelerator="cpu", devices=1, num_nodes=2, strategy="ddp")
    fabric.launch()
    total = fabric.all_reduce(torch.tensor(rank + 1), reduce_op="sum").item()
    print(fabric.global_rank, type(fabric.strategy.cluster_environment).__name__, total)
    if rank == 0:
        dist.barrier()
    """
    write(tmp_path, code)
    log = slurm("srun --nodes 2 --ntasks-per-node 1 nbdist wrap job.py 2>&1 || echo status $?")
    assert all(f"{rank} SLURMEnvironment 3" in log for rank in (0, 1)), log
    assert log.count("HangError") == 2, log
    assert log.endswith("status 1")
