"""What the log and the report of a job say when nobody is watching, and what a scheduler's signals do."""

import json
import signal

import psutil
import pytest

import nbdist
from support import wait_until
from support.scripts import finish, launch, signal_every_process, started, write

TWO = ("--nproc-per-node", "2")
STALL = """
def load_batch():
    open("stalled", "w").close()
    time.sleep(600)

if rank == 1:
    load_batch()
dist.all_reduce(torch.ones(1))
"""


def places(report):
    return {rank: row["site"]["source"] for row in report["rows"] for rank in row["ranks"]}


def test_a_long_wait_is_logged_and_sigterm_to_every_process_blames_the_stalled_rank(tmp_path):
    write(tmp_path, 'dist.init_process_group("gloo")' + STALL)
    log = tmp_path / "log"
    with log.open("w") as file, started(tmp_path, *TWO, "--report", "report.json", "job.py", stderr=file) as process:
        wait_until(lambda: "time.sleep(600)" in log.read_text())
        assert "in all_reduce #1 for rank 1" in log.read_text()
        signal_every_process(process.pid, signal.SIGTERM)
        assert finish(process).returncode == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["kind"], report["blame"], report["causes"]) == ("interrupted", [1], [])
    assert places(report) == {0: "dist.all_reduce(torch.ones(1))", 1: "time.sleep(600)"}
    assert "SIGTERM ended the job" in log.read_text() and "killed" not in log.read_text()


def test_a_group_s_time_out_blames_the_stalled_rank_and_the_report_has_each_attempt(tmp_path):
    head = """
import datetime
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
    sys.exit()
dist.init_process_group("gloo")
dist.barrier()
hasty = dist.new_group(timeout=datetime.timedelta(seconds=3))
"""
    write(tmp_path, head + STALL.replace("ones(1)", "ones(1), group=hasty"))
    job = launch(tmp_path, *TWO, "--max-restarts", "1", "--report", "report.json", "job.py")
    assert job.returncode == 0 and "timed out on rank 0, waiting for rank 1" in job.stderr, job.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    (first,) = report["earlier_attempts"]
    assert (report["kind"], first["kind"], first["blame"]) == ("ok", "timeout", [1])
    assert places(first)[1] == "time.sleep(600)" and "Timed out" in first["causes"][0]["title"]


def test_warnings_reach_each_rank_once_and_the_report_says_what_became_of_the_handlers(tmp_path):
    write(
        tmp_path,
        """
        import signal
        dist.init_process_group("gloo")
        signal.signal(signal.SIGUSR1, lambda *_: print("USR1", file=open(f"had-{rank}", "a")))
        signal.signal(signal.SIGUSR2, lambda *_: print("USR2", file=open(f"had-{rank}", "a")))
        signal.signal(signal.SIGINT, lambda *_: time.sleep(600) if rank == 0 else 1 / 0)
        open(f"had-{rank}", "w").close(), open(f"parent-{rank}", "w").write(str(os.getppid())), time.sleep(600)
        """,
    )

    def had():
        return [file.read_text().split() for file in sorted(tmp_path.glob("had-*"))]

    with started(tmp_path, *TWO, "--shutdown-timeout", "2", "--report", "report.json", "job.py") as process:
        wait_until(lambda: [bool(file.read_text()) for file in tmp_path.glob("parent-*")] == [True, True])
        keeper = psutil.Process(int((tmp_path / "parent-0").read_text())).parent()
        keeper.send_signal(signal.SIGUSR1)
        wait_until(lambda: had() == [["USR1"]] * 2)
        signal_every_process(process.pid, signal.SIGUSR2)
        wait_until(lambda: all("USR2" in each for each in had()))
        process.send_signal(signal.SIGINT)
        job = finish(process)
    assert had() == [["USR1", "USR2"]] * 2
    assert "Rank 0 was still running 2 s after the SIGINT, so nbdist sent SIGKILL" in job.stderr, job.stderr
    assert "Rank 1: ZeroDivisionError" in job.stderr and "Another process" not in job.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert all("time.sleep(600)" in line for line in places(report).values())


@pytest.mark.parametrize("who", ["the keeper", "every process"])
def test_a_cell_with_save_every_saves_once_more_when_it_is_pre_empted(tmp_path, who):
    build = """
import os, time
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.0)
step = 0
"""
    train = f"""
for batch in torch.utils.data.DataLoader(torch.ones(1, 2).expand(10**8, 2), num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
    step += 1
    open({str(tmp_path / "begun")!r}, "w").close()
    time.sleep(0.01)
"""
    with nbdist.start(2) as session:
        session.run(build)
        session.save("model", "optimizer", "step", to=tmp_path / "saves")
        keeper, launcher = psutil.Process(session.status()[0].pid).parents()[1:3]
        session.submit(train, save_every=10**9)
        wait_until((tmp_path / "begun").exists)
        if who == "the keeper":
            keeper.send_signal(signal.SIGTERM)
        else:
            signal_every_process(launcher.pid, signal.SIGTERM)
        with pytest.raises(nbdist.DistributedError, match="SIGTERM"):
            session.wait()
    with nbdist.start(2) as session:
        session.run(build)
        session.restore(source=tmp_path / "saves")
        steps = session.pull("step")
    assert steps[0] == steps[1] > 0


def test_in_such_a_cell_sigterm_still_ends_a_single_rank_and_its_children(pool):
    session = pool(2)
    session.run("step = 0")
    session.save("step")
    code = """
import multiprocessing, os, signal, time
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
child.start()
while child.is_alive():
    child.terminate()
if rank == 1:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
"""
    with pytest.raises(nbdist.RankDiedError, match="rank 1 was killed by SIGTERM"):
        session.run(code, save_every=5)
