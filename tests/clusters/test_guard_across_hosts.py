"""Operations that repeat cross hosts unasked. One that deviates is still kept from the backend."""

import re

import pytest

from clusters.lab import ALL_REDUCE, pulled
from support import wait_until

REPEATING = "%%distributed\nimport os, time\nfor _ in range(20): dist.all_reduce(torch.ones(2))\n"


@pytest.fixture(scope="module")
def cluster(login, ssh_config):
    login.run(f"%dist_init --hosts gpu1:2,gpu2:1 --ssh-config {ssh_config}")
    return login


def services_of(lab, name):
    def writes_the_log(process):
        return any(file.path.endswith("ledger.log") for file in process.open_files())

    return list(filter(writes_the_log, lab.hosts[name].guests()))


def test_a_steady_loop_sends_nothing_to_the_store(lab, cluster):
    cluster.run(REPEATING)
    port = pulled(cluster, "os.environ['MASTER_PORT']")[0]

    def packets():
        return sum(map(int, re.findall(r"data_segs_in:(\d+)", lab.login.run(f"ss -Htin sport = :{port}"))))

    before = packets()
    cluster.run(REPEATING + "for _ in range(200): dist.all_reduce(torch.ones(2))")
    assert packets() == before > 0


@pytest.mark.parametrize("wrong", [0, 2])
@pytest.mark.parametrize("is_late", [False, True])
def test_a_deviation_is_a_mismatch_that_kills_nobody(cluster, wrong, is_late):
    """gloo would abort a rank that is sent more than it expects."""
    cluster.run("%%distributed\nimport os")
    pids = pulled(cluster, "os.getpid()")
    cell = f"""{REPEATING}time.sleep(0.3 * ((rank == {wrong}) == {is_late}))
dist.all_reduce(torch.ones(2000 if rank == {wrong} else 2))"""
    report = cluster.attempt(cell).report
    assert (report["kind"], report["blame"]) == ("mismatch", [wrong])
    cluster.run(ALL_REDUCE)
    assert pulled(cluster, "os.getpid()") == pids


def test_an_asynchronous_deviation_does_not_wait_for_a_peer_that_holds_the_gil(cluster, tmp_path):
    pipe = tmp_path / "pipe"
    cluster.run(f"import os\nos.mkfifo({str(pipe)!r})")
    cluster.run(f"""{REPEATING}import ctypes
if rank == 2:
    ctypes.PyDLL(None).open({bytes(pipe)!r}, os.O_RDONLY)
work = dist.all_reduce(total := torch.ones(5), async_op=True)
if rank == 0:
    open({str(pipe)!r}, "w").close()
work.wait()
assert total[0] == 3""")


def test_a_service_that_dies_is_started_again(lab, cluster):
    cluster.run(REPEATING)
    [service] = services_of(lab, "gpu2")
    service.suspend()  # so that a question is lost with it
    cell = cluster.submit("%%distributed\nprint('deviating', flush=True)\ndist.all_reduce(torch.ones(7))")
    cluster.until(lambda: "deviating" in cell.text)
    service.kill()
    cluster.finish(cell)
    assert cell.status == "ok", cell.text
    assert wait_until(lambda: services_of(lab, "gpu2")) != [service]
    cluster.run(ALL_REDUCE)


def test_the_stop_button_ends_a_question_that_gets_no_answer(lab, cluster):
    cluster.run(REPEATING)
    [service] = services_of(lab, "gpu2")
    service.suspend()
    try:
        cell = cluster.submit("%%distributed\nprint('deviating', flush=True)\ndist.all_reduce(torch.ones(9))")
        cluster.until(lambda: "deviating" in cell.text)
        cluster.manager.interrupt_kernel()
        assert cluster.finish(cell).report["kind"] == "interrupted"
    finally:
        service.resume()
    cluster.run(ALL_REDUCE)
