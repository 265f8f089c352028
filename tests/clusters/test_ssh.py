"""One pool on two hosts, through a real sshd: what works on one host works here too."""

import json

import pytest

from clusters.lab import ADDRESSES, ALL_REDUCE, ENGINES, WORKERS, pulled

VARIABLES = "--env PYTHONHASHSEED=7 --env 'TOKEN=open sesame; $(true)'"


@pytest.fixture(scope="module")
def cluster(lab, login, ssh_config):
    """gpu2 is reached through gpu1, and lacks the notebook's folder."""
    lab.hosts["gpu2"].run(f"mount -t tmpfs tmpfs {login.folder.parent}")
    (login.folder / "hostfile").write_bytes(b"\xef\xbb\xbf# ours\r\ngpu1\tslots=2\r\n\r\nbehind-gpu1:1\r\n")
    try:
        login.started = login.run(f"%dist_init --hostfile hostfile --ssh-config {ssh_config} {VARIABLES}").text
    finally:
        lab.hosts["gpu2"].run(f"umount {login.folder.parent}")
    return login


def test_ranks_are_numbered_across_the_hosts_in_their_order(cluster):
    names = ("RANK", "LOCAL_RANK", "GROUP_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
    cluster.run("%%distributed\nimport os, socket")
    assert pulled(cluster, f"[socket.gethostname(), *(int(os.environ[name]) for name in {names})]") == [
        ["gpu1", 0, 0, 0, 2, 2],
        ["gpu1", 1, 1, 0, 2, 2],
        ["gpu2", 2, 0, 1, 1, 2],
    ]
    assert "3 ranks on the CPU of gpu1 and behind-gpu1" in cluster.started
    cluster.run(ALL_REDUCE)


def test_the_network_that_leads_somewhere_is_chosen(cluster):
    cluster.run("%%distributed\nimport os")
    names = ("MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    assert pulled(cluster, f"[os.environ[name] for name in {names}]") == [[ADDRESSES["login"], "data0", "=data0"]] * 3


def test_a_missing_folder_is_named_with_its_host(cluster):
    assert f"The folder {cluster.folder} is missing on behind-gpu1" in cluster.started
    assert [folder == str(cluster.folder) for folder in pulled(cluster, "__import__('os').getcwd()")] == [1, 1, 0]


def test_variables_reach_the_ranks_as_text_and_in_time_for_the_interpreter(cluster):
    cluster.run("%%distributed\nimport os")
    assert len(set(pulled(cluster, "hash('nbdist')"))) == 1
    assert pulled(cluster, "os.environ['TOKEN']") == ["open sesame; $(true)"] * 3


def test_the_same_options_keep_the_pool(cluster, ssh_config):
    assert (
        "Keeping the pool"
        in cluster.run(f"%dist_init --hosts gpu1:2,behind-gpu1:1 --ssh-config {ssh_config} {VARIABLES}").text
    )


def test_ddp_trains_and_variables_travel(cluster):
    cluster.run("data = list(range(300_000))\n%dist_push data")
    cell = cluster.run(
        """%%distributed
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
model(torch.full((1, 4), float(rank))).sum().backward()
print("sum", sum(data) + rank)
dist.barrier(dist.new_group([0, 1, 2]))"""
    )
    assert all(f"sum {sum(range(300_000)) + rank}" in cell.text for rank in range(3))
    assert "c10d" not in cell.text
    assert pulled(cluster, "model.module.weight.grad.tolist()") == [[[1.0] * 4]] * 3


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("assert rank != 2\ndist.barrier()", "error"),
        ("if rank != 2: dist.barrier()", "missing"),
        ("dist.all_reduce(torch.ones(3 if rank == 2 else 2))", "mismatch"),
        ("import os\nif rank == 2: os.kill(os.getpid(), 9)\ndist.barrier()", "died"),
    ],
)
def test_faults_are_judged_and_healed_across_hosts(cluster, code, kind):
    cluster.run("%%distributed\nkept = rank")
    report = cluster.attempt(f"%%distributed\n{code}").report
    assert (report["kind"], report["blame"]) == (kind, [2])
    cluster.run(ALL_REDUCE)
    assert pulled(cluster, "kept", [0, 1]) == [0, 1]


def test_rpc_crosses_hosts(cluster):
    cluster.run(
        """%%distributed
import socket
from torch.distributed import rpc
rpc.init_rpc(f"w{rank}", rank=rank, world_size=world_size)
answer = rpc.rpc_sync(f"w{(rank + 1) % 3}", socket.gethostname)
rpc.shutdown()"""
    )
    assert pulled(cluster, "answer") == ["gpu1", "gpu2", "gpu1"]


def test_everything_listens_on_the_chosen_interface_or_on_loopback(lab, cluster):
    for name, host in lab.hosts.items():
        ours = {place for place in host.listening() if place.rpartition(":")[2] not in ("22", "2022", "6817", "6818")}
        assert {place.rpartition(":")[0] for place in ours} - {"127.0.0.1"} == {ADDRESSES[name]}
    assert sum(place.startswith(ADDRESSES["login"]) for place in lab.login.listening()) == 5  # controller's 4, store


def test_no_key_is_in_a_command_line_an_environment_or_a_file(lab, cluster):
    keys = json.loads(cluster.run(ENGINES + "import json; print(json.dumps(vars(engines.keys)))").text)
    processes = [process for host in lab.hosts.values() for process in host.guests()]
    places = [repr((process.cmdline(), process.environ())).encode() for process in processes]
    places += [path.read_bytes() for name in lab.hosts for path in lab.scratch(name).rglob("*") if path.is_file()]
    assert not any("sesame" in repr(process.cmdline()) for process in processes)
    assert all(keys.values()) and len(processes) > 10
    assert not any(key.encode() in place for key in keys.values() for place in places)


def test_code_and_output_do_not_cross_the_network_in_the_clear(lab, cluster):
    with lab.capture() as packets:
        cluster.run("%%distributed\nprint('secret ' * 500)\ndist.broadcast_object_list(['torch is plain'])")
    assert b"torch is plain" in packets
    assert not any(sign in packets for sign in (b"secret", b"nbdist_request", b"@nbdist"))


def test_only_a_client_with_both_keys_is_obeyed(cluster):
    cluster.run(
        ENGINES
        + """
import dataclasses, queue, zmq
from nbdist._protocol import requests
from nbdist._transport.engines import EngineClient

replies = queue.SimpleQueue()

def client_that_asks(name, **changes):
    client = EngineClient(engines.services, dataclasses.replace(engines.keys, **changes), replies.put)
    client.send(name, engines.identities[2], requests.Ping())
    return client

clients = [
    client_that_asks("no_keys", signing="", curve_public=""),
    client_that_asks("no_curve", curve_public=""),
    client_that_asks("wrong_curve", curve_public=zmq.curve_keypair()[0].decode()),
    client_that_asks("unsigned", signing=""),
    client_that_asks("wrongly_signed", signing="0" * 64),
]
clients.append(client_that_asks("both_keys"))
assert replies.get(timeout=100).id == "both_keys"
"""
    )
    cluster.run(ALL_REDUCE)
    cluster.run("for client in clients: client.close()\nassert replies.empty()")


def test_shutdown_leaves_nothing_anywhere(lab, cluster):
    assert all(lab.hosts[name].guests() for name in WORKERS)
    cluster.run("%dist_shutdown")
    assert cluster.descendants() == []
    lab.await_nothing_left()
