"""Hosts that go quiet, are cut off or die; and a kernel that is killed."""

from pathlib import Path

import psutil
import pytest

from clusters.lab import ALL_REDUCE, pulled
from support import is_running, wait_until

LOOP_UNTIL_TOLD = """%%distributed
import os, time
print("looping", flush=True)
steps = 0
while True:
    word = torch.tensor([1, os.path.exists("enough")])
    dist.all_reduce(word)
    assert word[0] == world_size
    steps += 1
    print(f"step {steps} of rank {rank}.") if steps % 20 == 0 else time.sleep(0.01)
    if word[1]:
        break
"""


@pytest.fixture
def cluster(login, ssh_config):
    login.run(f"%dist_init --hosts gpu1:1,gpu2:2 --ssh-config {ssh_config}")
    login.run("%%distributed\nkept = rank")
    (login.folder / "enough").unlink(missing_ok=True)
    return login


def looping(notebook):
    cell = notebook.submit(LOOP_UNTIL_TOLD)
    notebook.until(lambda: "step 20 " in cell.text)
    return cell


def set_host_timeout(notebook, seconds):
    notebook.run("import dataclasses, nbdist\nsession = nbdist.current()")
    notebook.run(f"session.options = dataclasses.replace(session.options, host_timeout={seconds})")


def test_a_five_second_outage_is_a_wait_and_loses_nothing(lab, cluster):
    cell = looping(cluster)
    with lab.outage("gpu2", seconds=5):
        (cluster.folder / "enough").touch()
        assert cluster.finish(cell).status == "ok", cell.text
    waits = [report for report in cell.reports if "host gpu2 (ranks 1-2) has not answered" in report["summary"]]
    assert waits and all((report["kind"], report["blame"]) == ("waiting", [1, 2]) for report in waits)
    (steps,) = set(pulled(cluster, "steps"))
    assert all(f"step {step} of rank 2." in cell.text for step in range(20, steps + 1, 20))


def test_a_host_that_is_cut_off_is_named_and_comes_back_with_its_variables(lab, cluster):
    cell = looping(cluster)
    with lab.outage("gpu2"):
        report = cluster.finish(cell).report
        assert (report["kind"], report["blame"]) == ("frozen", [1, 2])
        assert "gpu2 is down or cut off" in report["summary"]
        assert pulled(cluster, "kept", 0) == 0
        assert "gpu2 is down or cut off" in cluster.attempt(ALL_REDUCE).text
        assert "gpu2 still cannot be reached" in cluster.attempt("%dist_restart").text
    assert "Contact with gpu2 is restored" in cluster.run("%dist_restart").text
    cluster.run(ALL_REDUCE)
    assert pulled(cluster, "kept") == [0, 1, 2]


def test_a_host_that_dies_is_named_once_and_restarted(lab, cluster):
    cell = looping(cluster)
    lab.kill_everything_on("gpu2")
    report = cluster.finish(cell).report
    assert (report["kind"], report["blame"]) == ("died", [1, 2])
    assert "gpu2" in report["summary"]
    assert pulled(cluster, "kept", 0) == 0
    assert "Ranks 1-2 were replaced by empty ones" in cluster.run("%dist_restart").text
    cluster.run(ALL_REDUCE)
    assert pulled(cluster, "globals().get('kept')") == [0, None, None]


def test_a_host_that_reboots_unseen_is_restarted(lab, cluster):
    set_host_timeout(cluster, 2)
    log = Path(cluster.run("print(session._connection.place.log_file)").text.strip())
    log.write_text("")
    elsewhere = cluster.submit(
        "%%rank 0\nimport os, time\nprint('begun')\nwhile not os.path.exists('enough'): time.sleep(0.01)"
    )
    cluster.until(lambda: "begun" in elsewhere.text)
    with lab.outage("gpu2"):
        lab.kill_everything_on("gpu2")
        wait_until(lambda: "host gpu2 is" in log.read_text())
        (cluster.folder / "enough").touch()
        assert cluster.finish(elsewhere).status == "ok", elsewhere.text  # it needs nothing of gpu2
        assert "gpu2 is down or cut off" in cluster.attempt(ALL_REDUCE).text
    set_host_timeout(cluster, 8)
    assert "Started again on gpu2" in cluster.run("%dist_restart").text
    cluster.run(ALL_REDUCE)
    assert pulled(cluster, "globals().get('kept')") == [0, None, None]


def test_a_supervisor_that_pauses_is_only_waited_for(lab, cluster):
    set_host_timeout(cluster, 2)
    supervisor = psutil.Process(pulled(cluster, "__import__('os').getppid()", 2))
    supervisor.suspend()
    cell = cluster.submit(ALL_REDUCE)
    cluster.until(lambda: cell.idle or "has not answered" in cell.text)
    supervisor.resume()
    assert cluster.finish(cell).status == "ok", cell.text


def test_a_killed_kernel_leaves_nothing_and_a_host_that_stays_cut_off_ends_its_ranks(lab, ssh_config, login, tmp_path):
    login.run("%dist_shutdown")
    with lab.notebook(tmp_path) as notebook:
        notebook.run(f"%dist_init --hosts gpu1:1,gpu2:1 --ssh-config {ssh_config} --orphan-timeout 5")
        looping(notebook)
        local = notebook.descendants()
        remote = [process for process in lab.hosts["gpu2"].guests() if "python" in process.name()]
        assert len(remote) == 4  # the launcher, the supervisor, the ledger and the rank
        with lab.outage("gpu2"):
            notebook.process.kill()
            lab.await_nothing_left(["gpu1"])
            wait_until(lambda: not any(map(is_running, [*local, *remote])))
    lab.await_nothing_left()
