"""The process that answers inquiries for a host, and its client of the store, against torch's real store."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
from torch.distributed import TCPStore

from nbdist._guard.channels import Channel
from nbdist._guard.ledgers.inquiries import Inquirer
from nbdist._guard.ledgers.prediction_logs import RankLog
from nbdist._host import ledger
from nbdist._protocol.hosts import LOOPBACK, RankPlan, Services
from nbdist._torch import versions
from nbdist._torch.store_client import StoreClient
from support import PATIENCE

SERVICE = "import pickle, sys; from nbdist._host.ledger import main; main(*pickle.load(sys.stdin.buffer))"

pytestmark = pytest.mark.skipif(not versions.is_tested(torch.__version__), reason="torch's own client serves then")


@pytest.fixture
def listener():
    with socket.create_server((LOOPBACK, 0)) as server:
        yield server


def store_on(listener):
    """As under a supervisor, the port outlives the store."""
    return TCPStore(
        *listener.getsockname(),
        is_master=True,
        wait_for_workers=False,
        timeout=timedelta(seconds=PATIENCE),
        master_listen_fd=os.dup(listener.fileno()),
    )


def test_the_client_pops_and_appends_as_torchs_does(listener):
    store = store_on(listener)
    items = ["one", "", "é" * 300_000]
    with contextlib.closing(StoreClient(*listener.getsockname())) as client, ThreadPoolExecutor() as threads:
        popped = threads.submit(lambda: [client.queue_pop("queue").decode() for _ in items])
        for item in items:
            store.queue_push("queue", item)
        assert popped.result(PATIENCE) == items
        for item in items:
            client.append("text", item)
        client.append("done", "yes")
        store.wait(["done"])
    assert store.get("text").decode() == "".join(items)


def test_the_service_answers_without_torch_and_outlives_the_store(listener, tmp_path):
    plan = RankPlan(1, 0, (0, 1), "cpu", "gloo", {})
    services = Services(LOOPBACK, {"store": listener.getsockname()[1]})
    channel = Channel("a channel", (), None, 0)
    assert RankLog(tmp_path, plan.rank, None).enter(channel, 5, 77)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(subprocess.Popen([sys.executable, "-c", SERVICE], stdin=subprocess.PIPE))
        stack.callback(service.kill)
        pickle.dump((plan, services, tmp_path), service.stdin)
        service.stdin.flush()

        def check():
            assert service.poll() is None

        for _ in range(2):
            inquirer = Inquirer(store_on(listener), 0, check)
            assert inquirer.all_agree([1], channel.id, 5, 77)
            assert not inquirer.all_agree([1], channel.id, 5, 78)
            del inquirer  # and the store with it
        if sys.platform == "linux":
            assert not [each.path for each in psutil.Process(service.pid).memory_maps() if "libtorch" in each.path]


@pytest.mark.parametrize(("version", "is_tested"), [("2.8.0+cpu", True), ("3.0.0", False), ("unknown", False)])
def test_only_a_tested_torch_gets_our_client(monkeypatch, version, is_tested):
    monkeypatch.setattr(ledger, "torch_build", lambda: {"__version__": version})
    assert ledger._is_torch_tested() == is_tested
