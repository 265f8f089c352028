"""The notebook on a machine that no host can call, so that the coordinator runs on the first host."""

import os
import subprocess
import sys

import pytest

from clusters.lab import ADDRESSES, ALL_REDUCE, WORKERS, pulled
from clusters.servers import SECOND_SSH_PORT, start_agent
from support import PATIENCE, is_running, wait_until

COUNT_UNTIL_TOLD = """%%distributed {}
import itertools, os, time
for step in itertools.count():
    print(f"step {{step}} of rank {{rank}}.")
    word = torch.tensor([os.path.exists({!r})], dtype=torch.int)
    dist.all_reduce(word)
    if word:
        break
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def config(lab, ssh_config):
    """Only the laptop knows these names, and that gpu2 takes logins on another port."""
    path = lab.folder / "laptop_config"
    path.write_text(
        f"""
        Host front
            HostName {ADDRESSES["gpu1"]}
            IdentityAgent {start_agent(lab)}
            ForwardAgent yes
        Host back other-user
            HostName {ADDRESSES["gpu2"]}
            Port {SECOND_SSH_PORT}
            ProxyJump gpu1
        Host other-user
            User no-such-user
        Host careless
            HostName gpu2
            UserKnownHostsFile /dev/null
            StrictHostKeyChecking no
        {ssh_config.read_text()}
        """
    )
    with lab.firewall("laptop", "oifname login tcp flags == syn"):
        yield path
    lab.await_nothing_left()


@pytest.fixture
def state(tmp_path):
    return {"XDG_STATE_HOME": str(tmp_path / "state")}


@pytest.fixture
def command(lab, state):
    def run(*words, host="login"):
        env = {**os.environ, **(state if host == "login" else {"XDG_STATE_HOME": str(lab.folder / f"state-{host}")})}
        inside = lab.hosts[host].inside(sys.executable, "-m", "nbdist", *words)
        done = subprocess.run(inside, env=env, capture_output=True, text=True, timeout=PATIENCE)
        return done.stdout + done.stderr

    return run


def test_the_coordinator_moves_by_itself_and_all_works_as_before(lab, config, tmp_path):
    with lab.notebook(tmp_path, OF_THE_LAPTOP="1", NCCL_SOCKET_IFNAME="data") as laptop:
        for name in WORKERS:
            lab.hosts[name].run(f"mount -t tmpfs tmpfs {tmp_path.parent}")
        try:
            with lab.firewall("port", "iifname gpu1 tcp dport 22"):
                started = laptop.run(f"%dist_init --hosts front:1,back:1 --ssh-config {config} --env GIVEN=1").text
        finally:
            for name in WORKERS:
                lab.hosts[name].run(f"umount -l {tmp_path.parent}")
        assert "The hosts cannot call this machine, so the coordinator runs on front" in started
        assert "2 ranks on the CPU of front and back" in started and "is missing on front and back" in started
        assert "Keeping" in laptop.run(f"%dist_init --hosts front:1,back:1 --ssh-config {config} --env GIVEN=1").text
        laptop.run(f"{ALL_REDUCE}import os")
        names = ("MASTER_ADDR", "GIVEN", "NCCL_SOCKET_IFNAME", "OF_THE_LAPTOP")
        assert pulled(laptop, f"[os.uname().nodename, *map(os.environ.get, {names})]") == [
            [name, ADDRESSES["gpu1"], "1", "data", None] for name in WORKERS
        ]
        assert not any(place.startswith(ADDRESSES["login"]) for place in lab.login.listening())

        with lab.capture() as packets:
            laptop.run("import os\nsent = b'secret' + os.urandom(3 << 20)\n%dist_push sent")
            laptop.run("assert nbdist.current().pull('sent') == [sent] * 2")
        assert len(packets) > 6 << 20 and b"secret" not in packets
        assert laptop.attempt("%%distributed\nif rank: dist.barrier()").report["kind"] == "missing"
        busy = laptop.attempt(COUNT_UNTIL_TOLD.format("", "/never"), stop_when=lambda cell: "step 1 " in cell.text)
        assert busy.report["kind"] == "interrupted"
        assert "must run on front" in laptop.attempt("nbdist.current().ipyparallel_client()").text

        laptop.run("%dist_shutdown")
        assert laptop.descendants() == []
        lab.await_nothing_left()


def test_a_kept_pool_outlasts_an_outage_and_the_kernel(lab, config, state, command, tmp_path):
    line, enough = f"%dist_init --hosts front:1,back:1 --ssh-config {config} --keep train", tmp_path / "enough"
    with lab.notebook(tmp_path, **state) as laptop:
        # The outage outlasts the link's time-out, and the one after which a pool that is not kept ends.
        laptop.run("from nbdist._client import connection\nconnection._SECONDS_UNTIL_IT_DIALS_AGAIN = 1")
        laptop.run(f"{line} --orphan-timeout 5")
        cell = laptop.submit(COUNT_UNTIL_TOLD.format("", str(enough)))
        laptop.until(lambda: "step 1 " in cell.text)
        old_link = laptop.descendants()
        with lab.outage("login"):
            laptop.until(lambda: "has not answered" in cell.text)
            wait_until(lambda: not any(map(is_running, old_link)))
            enough.touch()
        assert laptop.finish(cell).status == "ok", cell.text
        steps = pulled(laptop, "step", 1)
        assert steps > 20 and all(cell.text.count(f"step {step} of rank 1.") == 1 for step in range(steps + 1))

        enough.unlink()
        laptop.run(COUNT_UNTIL_TOLD.format("--background", str(enough)))
        local = laptop.descendants()
        laptop.process.kill()
        wait_until(lambda: not any(map(is_running, local)))

    assert "It is running" in command("status", "train") and "It is running" in command("status", host="gpu1")
    with lab.notebook(tmp_path, **state) as laptop:
        assert "Attached to train: 2 ranks" in laptop.run(f"{line} --orphan-timeout 5 --allow-rerun").text
        enough.touch()
        laptop.run("%dist_wait")

        lab.kill_everything_on("gpu2")  # the agent that the start has used went with its ssh session
        assert "back" in laptop.attempt(ALL_REDUCE).report["summary"]
        laptop.run("%dist_restart")
        laptop.run("%env RUN=second\nimport os, secrets\nos.environ['STRIPE'] = secrets.token_hex()")
        notices = laptop.run(ALL_REDUCE).text
        assert "RUN was sent to the other hosts" in notices and "STRIPE may be private" in notices
        assert pulled(laptop, "[*map(__import__('os').getenv, ('RUN', 'STRIPE'))]", 1) == ["second", None]
        assert pulled(laptop, "'step' in globals()") == [True, False]
        laptop.run("%dist_detach")

        (tmp_path / "state/nbdist/pools/train.json").unlink()  # as on a second laptop
        assert "already running on front" in laptop.attempt(line).text
        assert "Attached to train" in laptop.run("%dist_attach").text

    config.write_text("Port 2222\n" + (working := config.read_text()))
    refused = command("stop", "train")
    config.write_text(working)
    assert "train is on front, but front refused the ssh connection" in refused
    assert "train has been shut down" in command("stop", "train")
    lab.await_nothing_left()
    assert "no kept pool" in command("status") and "no kept pool" in command("status", host="gpu1")


def test_a_kept_pool_that_has_ended_says_why_once(lab, config, tmp_path):
    """Here the two machines share their registry, as with a home folder on NFS."""
    with lab.notebook(tmp_path, XDG_STATE_HOME=str(lab.folder / "state-gpu1")) as laptop:
        started = laptop.run(f"%dist_init --hosts gpu1:1 --ssh-config {config} --keep brief --keep-timeout 0.1")
        assert "1 rank on the CPU of gpu1" in started.text
        laptop.run("%dist_detach")
        lab.await_nothing_left()
        assert "(--keep-timeout)" in laptop.attempt("%dist_attach brief").text
        assert "no kept pool named brief" in laptop.attempt("%dist_attach brief").text


def test_a_pool_that_is_not_kept_ends_with_the_kernel_or_the_link(lab, config, tmp_path):
    with lab.notebook(tmp_path) as laptop:
        laptop.run(f"%dist_init --hosts gpu1:1 --ssh-config {config} --coordinator first-host --orphan-timeout 4")
        pool = [process for process in lab.hosts["gpu1"].guests() if "_launch.main" in " ".join(process.cmdline())]
        with lab.outage("login"):
            wait_until(lambda: pool and not any(map(is_running, pool)))
            assert not any(lab.scratch("gpu1").glob("nbdist-*"))
        assert "--orphan-timeout" in laptop.attempt(ALL_REDUCE).text

        laptop.run(f"%dist_init --hosts gpu1:1 --ssh-config {config} --coordinator first-host")
        local = laptop.descendants()
        laptop.process.kill()
        lab.await_nothing_left()
        wait_until(lambda: not any(map(is_running, local)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--hosts wrong-key", ["wrong-key refused the ssh key", "ssh-copy-id"]),
        ("--hosts gpu1 --python /no/python", ["the interpreter was not found on gpu1"]),
        ("--hosts gpu1,back", ["from gpu1, back refused the ssh key", "`ForwardAgent yes` for gpu1"]),
        ("--hosts front,other-user", [f"ssh -l no-such-user -p {SECOND_SSH_PORT} {ADDRESSES['gpu2']} true"]),
        ("--hosts front,careless", ["from front, the host key of careless is not known", "On front: Run `ssh gpu2`"]),
    ],
)
def test_a_failed_start_names_the_machine_the_cause_and_the_fix(lab, login, config, options, words):
    cell = login.attempt(f"%dist_init --ssh-config {config} --keep failing {options}")
    text = " ".join(cell.text.split())
    assert cell.status == "error" and all(word in text for word in words), text
    assert login.descendants() == []
    lab.await_nothing_left()
