"""`nbdist run` once for each node, and `nbdist wrap` under other launchers, all on loopback."""

import contextlib
import os
import signal
import socket
import sys

import pytest

import nbdist
from nbdist._client import joining
from nbdist._errors import OptionError
from nbdist._protocol import clients
from support import wait_until
from support.nodes import WRAP, Nodes
from support.scripts import TORCHRUN, launch, signal_every_process, write

ENVIRONMENT = "import os, sys, time\nrank = int(os.environ['RANK'])\n"
HANG = """
dist.init_process_group("gloo")
print(rank, *sys.argv[1:], os.environ["LOCAL_RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"])
if rank == 0:
    dist.barrier()
"""


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as started:
        yield started


def static(port, number, size=2):
    return "--nnodes", str(size), "--node-rank", str(number), "--master-port", port


def test_each_node_has_its_own_command_folder_output_and_restarts(nodes, tmp_path):
    code = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "OWN", "NBDIST_SECRET")
    print(attempt, *map(os.environ.get, names), os.path.basename(os.getcwd()), *sys.argv)
    open(f"../began-{attempt}-{rank}", "w")
    while not all(os.path.exists(f"../began-{attempt}-{other}") for other in range(3)):
        time.sleep(0.01)
    assert (rank, attempt) != (2, "0"), "only at first"
    """
    for name in "ab":
        write(tmp_path, code, f"{name}/{name}.py", ENVIRONMENT)
    shared = {"PET_NNODES": "2", "PET_MASTER_PORT": nodes.port(), "PET_MAX_RESTARTS": "1", "NBDIST_SECRET": "s" * 16}
    words = ("--nproc-per-node", "2", "--env", "OWN=late", "--tee", "1", "--log-dir", "logs", "b.py", "y")
    second = nodes.start(*words, folder=tmp_path / "b", PET_NODE_RANK="1", **shared)
    first = nodes.start("--env", "OWN=early", "a.py", "x", folder=tmp_path / "a", **shared)
    assert (first.status(), second.status()) == (0, 0), first.err
    assert first.out.splitlines() == [f"{attempt} 0 0 0 3 early None a a.py x" for attempt in (0, 1)]
    assert sorted(second.out.splitlines()) == [
        f"[default{rank}]:{attempt} {rank} {rank - 1} 1 3 late None b b.py y" for rank in (1, 2) for attempt in (0, 1)
    ]
    (log,) = tmp_path.glob("b/logs/*/attempt_1/2/stdout.log")
    assert log.read_text() == "1 2 1 1 3 late None b b.py y\n"
    for node in (first, second):
        assert "only at first" in node.err
        assert "starting again, 1 of 1 times" in node.err


def test_a_signal_to_one_node_reaches_every_rank_once(nodes, tmp_path):
    code = """
    import signal
    signal.signal(signal.SIGUSR1, lambda *_: print("warned"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
    print("ready")
    time.sleep(600)
    """
    write(tmp_path, code, head=ENVIRONMENT)
    words = ("--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"localhost:{nodes.port()}", "job.py")
    both = [nodes.start(*words), nodes.start(*words)]
    for node in both:
        node.await_text("ready")
    late = nodes.start(*words)
    other = nodes.start("--rdzv-id", "other", *words)
    assert (late.status(), other.status()) == (1, 1)
    assert "has all its 2 nodes already" in late.err
    assert "serves the job 'none', and this is 'other'" in other.err
    for node in both:
        node.process.send_signal(signal.SIGUSR1)
    for node in both:
        node.await_text("warned")
    both[1].process.terminate()
    for node in both:
        assert (node.status(), node.out) == (1, "ready\nwarned\nsaved\n")
        assert "SIGTERM" in node.err


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("finished", [0, 1])
def test_the_loss_of_a_node_that_has_finished_costs_no_work(nodes, tmp_path, monkeypatch, finished, number):
    code = f"""
    if rank != {finished}:
        while not os.path.exists("go"):
            time.sleep(0.01)
        print("saved")
    """
    write(tmp_path, code, head=ENVIRONMENT)
    port = nodes.port()
    both = [nodes.start(*static(port, each), "job.py", XDG_STATE_HOME=str(tmp_path)) for each in (0, 1)]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    await_a_finished_rank()
    both[finished].process.send_signal(number)
    if finished == 0:
        both[1].await_text("others go on")
    else:
        assert both[1].status() == (0 if number == signal.SIGTERM else -number)
    (tmp_path / "go").touch()
    working = both[1 - finished]
    assert (working.status(), working.out) == (0, "saved\n"), working.err


def test_nor_does_sigterm_to_every_process_of_a_leader_that_has_finished(nodes, tmp_path, monkeypatch):
    code = """
    if rank:
        while not os.path.exists("go"):
            time.sleep(0.01)
        time.sleep(1)  # a save that takes longer than a signal takes to be passed on
        print("saved")
    """
    write(tmp_path, code, head=ENVIRONMENT)
    port = nodes.port()
    leader, other = [nodes.start(*static(port, each), "job.py", XDG_STATE_HOME=str(tmp_path)) for each in (0, 1)]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    await_a_finished_rank()
    signal_every_process(leader.process.pid, signal.SIGTERM)
    (log,) = tmp_path.glob("nbdist/**/*.log")
    wait_until(lambda: log.read_text().count("has received SIGTERM") >= 3)  # the launcher, keeper and supervisor
    (tmp_path / "go").touch()
    assert (other.status(), other.out, leader.status()) == (0, "saved\n", 0), other.err


def await_a_finished_rank():
    def has_finished():
        with contextlib.suppress(OptionError), contextlib.closing(joining.attach_by_name(None)) as connection:
            board = connection.ask(clients.GetActivity()).board
            return board and any(rank.state == "finished" for rank in board.ranks)

    wait_until(has_finished)


def test_a_warning_spares_the_children_and_wrap_exits_as_the_script(nodes, tmp_path):
    code = """
    import signal, subprocess
    child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    had = []
    signal.signal(signal.SIGUSR1, lambda *_: had.append(print("warned")))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(85 * rank))
    print("ready")
    while not had:
        time.sleep(0.01)
    child.communicate()
    print("child", child.returncode)
    time.sleep(600)
    """
    write(tmp_path, code, head=ENVIRONMENT)
    port = nodes.port()
    both = [start_task(nodes, port, rank, "job.py") for rank in (0, 1)]
    for task in both:
        task.await_text("ready")
    both[0].process.send_signal(signal.SIGUSR1)
    for task in both:
        task.await_text("child 0")
    both[1].process.terminate()
    assert [task.status() for task in both] == [0, 85]


def start_task(nodes, port, rank, script):
    variables = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    return nodes.start("--port", port, script, launcher=(sys.executable, *WRAP), **variables)


def test_wrap_without_a_launcher_says_how_to_get_more_ranks(tmp_path):
    write(tmp_path, "dist.init_process_group('gloo', rank=0, world_size=2)", head="import torch.distributed as dist\n")
    job = launch(tmp_path, "job.py", launcher=(sys.executable, *WRAP))
    assert job.returncode == 1
    assert "use `nbdist run --nproc-per-node N`" in " ".join(job.stderr.split())


def test_a_task_without_the_script_tells_the_other(nodes, tmp_path):
    write(tmp_path, "")
    port = nodes.port()
    other = start_task(nodes, port, 0, "job.py")
    other.await_text("waiting")
    assert start_task(nodes, port, 1, "typo.py").status() == 2
    assert other.status() == 1
    assert "there is no script 'typo.py'" in other.err


def test_a_kept_job_holds_its_nodes_until_it_is_stopped(nodes, tmp_path):
    write(tmp_path, "answer = 41 + rank\nassert rank == 0")
    port = nodes.port()
    both = [nodes.start(*static(port, number), "--keep", "on-nodes", "job.py") for number in (0, 1)]
    both[1].await_text("keeps its allocation")
    session = nbdist.attach("on-nodes", quiet=True)
    try:
        assert session.pull("answer", 1) == 42
        assert [node.process.poll() for node in both] == [None, None]
    finally:
        session.shutdown()
    assert [node.status() for node in both] == [1, 1]


@pytest.mark.parametrize(
    ("second", "reason"),
    [((0, 2), "two nodes have the node rank 0"), ((1, 3), "expects 3 nodes, but")],
)
def test_nodes_that_contradict_each_other_both_say_so(nodes, tmp_path, second, reason):
    write(tmp_path, "")
    port = nodes.port()
    both = [nodes.start(*static(port, 0), "job.py"), nodes.start(*static(port, *second), "job.py")]
    for node in both:
        assert node.status() == 1
        assert reason in node.err


@pytest.mark.parametrize("lacking", [0, 1])
def test_a_node_without_the_script_tells_the_other(nodes, tmp_path, lacking):
    write(tmp_path, "")
    port = nodes.port()
    other = nodes.start(*static(port, 1 - lacking), "job.py")
    other.await_text("waiting")
    assert nodes.start(*static(port, lacking), "typo.py").status() == 2
    assert other.status() == 1
    assert f"on {socket.gethostname()}, there is no script 'typo.py'" in other.err


def test_a_port_in_use_is_named_on_every_node(nodes, tmp_path):
    write(tmp_path, "")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        for node in [nodes.start(*static(port, number), "job.py") for number in (0, 1)]:
            assert node.status() == 1
            assert f"port {port} on 127.0.0.1 is in use by another program" in node.err


def test_a_command_that_is_written_in_python_runs(tmp_path):
    write(
        tmp_path,
        "print(rank, os.path.basename(sys.argv[0]), sys.argv[1])",
        "bin/tune",
        f"#!{sys.executable}\n{ENVIRONMENT}",
    )
    (tmp_path / "bin/tune").chmod(0o755)
    job = launch(tmp_path, "--no-python", "tune", "--fast", env={"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"})
    assert (job.returncode, job.stdout) == (0, b"0 tune --fast\n"), job.stderr


def test_wrap_under_torchrun_reports_a_hang_once(tmp_path):
    write(tmp_path, HANG)
    job = launch(tmp_path, "--standalone", "--nproc-per-node", "2", *WRAP, "job.py", "a", launcher=TORCHRUN)
    assert (job.returncode, sorted(job.stdout.splitlines())) == (1, [b"0 a 0 0", b"1 a 1 0"]), job.stderr
    assert job.stderr.count("rank 0 waits in barrier #1 for rank 1, which has finished the script") == 1


def test_wrap_under_accelerate_keeps_its_configuration(nodes, tmp_path):
    code = """
    from accelerate import Accelerator
    accelerator = Accelerator()
    total = accelerator.reduce(torch.tensor(accelerator.local_process_index + 1))
    print(accelerator.process_index, total.item(), accelerator.mixed_precision)
    """
    write(tmp_path, code)
    settings = "distributed_type: MULTI_GPU\nnum_processes: 2\nmixed_precision: bf16"
    (tmp_path / "config.yaml").write_text(f"{settings}\nmain_process_port: {nodes.port()}\n")
    accelerate = (sys.executable, "-m", "accelerate.commands.launch", "--config_file", "config.yaml")
    job = launch(tmp_path, *WRAP, "job.py", launcher=accelerate, env={"ACCELERATE_USE_CPU": "true"})
    assert (job.returncode, sorted(job.stdout.splitlines())) == (0, [b"0 3 bf16", b"1 3 bf16"]), job.stderr
