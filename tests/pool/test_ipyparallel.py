"""ipyparallel's own Client on a pool."""

import os
import signal
from pathlib import Path

import ipyparallel
import numpy
import psutil
import pytest
import torch
import zmq
from zmq.utils.monitor import recv_monitor_message

import nbdist
from support import PATIENCE, wait_until

ALL_REDUCE = "total = torch.tensor([rank + 1])\ndist.all_reduce(total)\nassert total.item() == 3"
BUSY = "import time\nprint('begun')\nwhile True: time.sleep(0.01)"


@pytest.fixture
def session(pool):
    return pool(2)


@pytest.fixture
def client(session):
    with session.ipyparallel_client() as client:
        yield client


def finished(result):
    """With its output, which may come after the reply."""
    assert result.wait(PATIENCE) and result.wait_for_output(PATIENCE)
    return result


def test_it_shares_the_namespace_of_the_cells(session, client):
    assert type(client) is ipyparallel.Client and client.ids == [0, 1]
    session.run("mine = torch.full([2], rank)")
    assert client[1]["mine"].tolist() == [1, 1]
    client[:].push({"weights": torch.ones(2), "large": numpy.arange(1 << 18)}, block=True)
    client[:].scatter("part", range(4), block=True)
    client[:].execute("both = (mine + weights).tolist(), int(large[-1]), list(part)", block=True)
    assert session.pull("both") == [([1, 1], (1 << 18) - 1, [0, 1]), ([2, 2], (1 << 18) - 1, [2, 3])]
    assert (client[0]["large"] == numpy.arange(1 << 18)).all()
    add = ipyparallel.interactive(lambda a, b: a + b)  # or the ranks would import this module
    assert client[:].apply_sync(add, ipyparallel.Reference("rank"), b=10) == [10, 11]
    assert client[:].map_sync(abs, range(-4, 0)) == [4, 3, 2, 1]
    session.run(ALL_REDUCE)


def test_output_goes_to_whoever_asked(session, client):
    session.run("import logging, sys\nlog = logging.Logger('a')\nlog.addHandler(logging.StreamHandler())")
    code = "import asyncio\nawait asyncio.sleep(0)\nwrite = sys.stdout.write\nprint('é', rank)\nlog.error('oh')\n"
    result = finished(client[:].execute(code + "display('shown')\nrank + 5", silent=False))
    assert (result.stdout, result.stderr) == (["é 0\n", "é 1\n"], ["oh\n"] * 2)
    assert [each["data"]["text/plain"] for each in result.execute_result] == ["5", "6"]
    assert result.outputs[1][0]["data"]["text/plain"] == "'shown'"
    assert finished(client[0].execute("rank")).execute_result is None
    assert finished(client[1].apply_async(print, "applied")).stdout == "applied\n"
    cell = session.run("write('later\\n')\nlog.error('again')\n7")
    assert (cell.stdout[1], cell.stderr[1], cell.results[1]) == ("later\n", "again\n", "7")


def test_an_error_names_the_rank_and_the_line(session, client):
    with pytest.raises(ipyparallel.CompositeError) as raised:
        client[:].execute("share = 1 / (1 - rank)", block=True)
    ((name, value, lines, engine),) = raised.value.elist
    assert (name, value, engine["engine_id"]) == ("ZeroDivisionError", "division by zero", 1)
    assert "share = 1 / (1 - rank)" in lines and "nbdist" not in lines and "IPython" not in lines
    for code, error in [("1 +", "SyntaxError"), ("raise SystemExit(3)", "SystemExit"), ("input()", "only a cell")]:
        with pytest.raises(ipyparallel.RemoteError, match=error):
            client[0].execute(code, block=True)
    with pytest.raises(ipyparallel.RemoteError, match="NameError"):
        client[0]["missing"]
    session.run(ALL_REDUCE)


def test_what_a_pool_cannot_do_is_refused_at_once(session, client):
    for attempt, advice in [
        (lambda: client[0].execute("dist.all_reduce(torch.ones(1))", block=True), "%%distributed"),
        (lambda: client[0].execute("dist.new_group([0, 1])", block=True), "%%distributed"),
        (lambda: client.load_balanced_view().apply_sync(os.getpid), "direct view"),
        (lambda: client.broadcast_view().apply_sync(os.getpid), "direct view"),
        (lambda: client.broadcast_view(is_coalescing=True).apply_sync(os.getpid), "direct view"),
        (lambda: client.clear(block=True), "%dist_restart"),
        (lambda: client.send_signal(signal.SIGKILL, block=True), "%dist_restart"),
        (lambda: client.shutdown(hub=True), "%dist_shutdown"),
    ]:
        with pytest.raises(ipyparallel.RemoteError, match=advice):
            attempt()
    session.run(f"group = dist.new_group([0, 1])\ndist.barrier(group)\n{ALL_REDUCE}")
    with pytest.raises(nbdist.HangError) as raised:
        session.run("if rank: dist.barrier()")
    assert (raised.value.report.kind, raised.value.report.blame) == ("missing", [0])


@pytest.mark.parametrize("code", [BUSY, "import asyncio\nprint('begun')\nawait asyncio.Event().wait()"])
def test_the_client_can_interrupt_and_abort(session, client, code):
    busy, queued = client[1].execute(code), client[1].execute("ran = True")
    wait_until(lambda: busy.stdout)
    client.abort(queued, block=True)
    client.send_signal(signal.SIGINT, block=True)
    with pytest.raises(ipyparallel.RemoteError, match="KeyboardInterrupt"):
        busy.get(PATIENCE)
    with pytest.raises(ipyparallel.error.TaskAborted):
        queued.get(PATIENCE)
    session.run(f"assert 'ran' not in globals()\n{ALL_REDUCE}")


def test_stopping_a_cell_ends_the_requests_that_it_waits_behind(session, client):
    requests = [client[1].execute(BUSY) for _ in range(3)]
    wait_until(lambda: requests[0].stdout)
    with pytest.raises(nbdist.HangError):
        session.run(ALL_REDUCE, timeout=0.5)
    for request in requests:
        with pytest.raises(ipyparallel.RemoteError, match="KeyboardInterrupt"):
            request.get(PATIENCE)
    session.run(ALL_REDUCE)
    assert client[:]["rank"] == [0, 1]


def test_a_rank_keeps_its_id_through_its_death_and_the_controllers(session, client):
    def kill_rank_0():
        with pytest.raises(ipyparallel.error.RemoteError, match="EngineError"):
            client[0].apply_async(os._exit, 1).get(PATIENCE)
        assert client.ids == [1]
        wait_until(lambda: session.status()[0].state == "dead")
        with pytest.raises(nbdist.RankDiedError):
            session.run("pass")
        wait_until(lambda: client.ids == [0, 1])
        assert client[:]["rank"] == [0, 1]

    kill_rank_0()
    supervisor = psutil.Process(client[0].apply_sync(os.getppid))
    (controller,) = (p for p in supervisor.children() if any("controller.log" in f.path for f in p.open_files()))
    (log,) = {Path(file.path) for file in controller.open_files()}
    controller.kill()
    wait_until(lambda: not psutil.pid_exists(controller.pid))
    with session.ipyparallel_client() as second:
        session.run(ALL_REDUCE)
        assert second[:]["rank"] == [0, 1]
    kill_rank_0()
    assert log.read_text() == ""


def test_it_is_closed_with_its_session():
    with nbdist.start(1, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""}) as session:
        client = session.ipyparallel_client()
        assert client[0]["world_size"] == 1
    with pytest.raises(RuntimeError, match="closed"):
        client[0]["world_size"]


def test_output_cannot_be_read_without_the_key(session, client):
    with zmq.Context() as context, context.socket(zmq.SUB) as stranger:
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as events:
            stranger.subscribe(b"")
            stranger.connect(client._config["iopub"])
            assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
            stranger.disable_monitor()
        assert finished(client[0].execute("print('secret')")).stdout == "secret\n"
        assert not stranger.poll(0)
