"""A start succeeds, or says why not and leaves nothing behind. What it opens is closed to others."""

import base64
import concurrent.futures
import dataclasses
import ipaddress
import stat
from pathlib import Path

import psutil
import pytest

import nbdist
from nbdist._coordinator.nccl_trial import gist
from nbdist._protocol import requests
from nbdist._transport.engines import EngineClient
from support import PATIENCE, is_running, wait_until
from support.pools import engines, in_coordinator

CPU = {"CUDA_VISIBLE_DEVICES": ""}
ALL_REDUCE = "total = torch.tensor([rank + 1])\ndist.all_reduce(total)\ntotal = total.item()"
# The deadline comes then, however slow the machine.
ONCE_THE_OTHERS_ARE_UP = """
from nbdist._coordinator.startup import Startup
async def await_ranks(startup, members, stock=Startup.await_ranks):
    await startup._pool.wait(lambda: sum(member.registered for member in members) == 2 and os.path.exists("{}"), None)
    startup.deadline._end = 0
    await stock(startup, members)
Startup.await_ranks = await_ranks
"""


@pytest.fixture
def leaves_nothing(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    before = set(psutil.Process().children(recursive=True))
    yield
    assert list(filter(is_running, set(psutil.Process().children(recursive=True)) - before)) == []
    assert list((tmp_path / "tmp").iterdir()) == []


@pytest.fixture
def sabotage(tmp_path, monkeypatch):
    """Runs this code in the interpreters that the pool starts."""

    def install(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")

    return install


def in_rank(rank, code):
    return f"""
import faulthandler, os, time
stock = faulthandler.register
def register(*arguments, **named):
    stock(*arguments, **named)
    if os.environ.get("RANK") == "{rank}":
        {code}
faulthandler.register = register
"""


def processes_of(session):
    session.run("import os; supervisor = os.getppid()")
    launcher = psutil.Process(session.pull("supervisor", 0)).parent().parent()
    return [launcher, *launcher.children(recursive=True)]


def test_four_pools_at_once_never_collide(leaves_nothing):
    def run(number):
        with nbdist.start(2, quiet=True, env=CPU, start_timeout=4 * PATIENCE) as session:
            session.run(f"total = torch.tensor([{number}])\ndist.all_reduce(total)")
            return session.pull("total", 1).item()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(4))) == [0, 2, 4, 6]


def test_spawned_ranks_work_and_are_replaced(leaves_nothing):
    with nbdist.start(2, quiet=True, env=CPU, start_method="spawn") as session:
        session.run("import psutil\nline = ' '.join(psutil.Process().cmdline())")
        assert all("spawned" in line and engines(session).keys.signing not in line for line in session.pull("line"))
        session.restart(1)
        session.run(ALL_REDUCE)
        assert session.pull("total") == [3, 3]


def test_names_of_this_machine_are_hosts_without_ssh(leaves_nothing, capsys):
    with nbdist.start(hosts="localhost:2,127.0.0.1:1", env=CPU, master_addr="10.1.2.3") as session:
        session.run(f"import os\n{ALL_REDUCE}\nplace = os.environ['GROUP_RANK'], local_rank, os.environ['MASTER_ADDR']")
        assert session.pull("total") == [6, 6, 6]
        assert session.pull("place") == [("0", 0, "127.0.0.1"), ("0", 1, "127.0.0.1"), ("1", 0, "127.0.0.1")]
    assert "-a has no effect" in capsys.readouterr().out


def test_a_rank_that_dies_while_starting_is_named_with_its_last_output(leaves_nothing, sabotage):
    sabotage(in_rank(1, "raise ImportError('libfancy.so is missing')"))
    with pytest.raises(nbdist.StartupError, match=r"(?s)rank 1 exited with status 1 while.*libfancy") as raised:
        nbdist.start(3, quiet=True, env=CPU)
    assert (raised.value.report.kind, raised.value.report.blame) == ("startup", [1])


def test_a_rank_that_never_arrives_is_named_with_its_stack(leaves_nothing, sabotage, monkeypatch, tmp_path):
    sabotage(in_rank(1, f"print('waiting for a licence', flush=True); os.mkdir('{tmp_path}/stuck'); time.sleep(600)"))
    monkeypatch.setenv("PYTHONPATH", in_coordinator(tmp_path, ONCE_THE_OTHERS_ARE_UP.format(tmp_path / "stuck")))
    with pytest.raises(nbdist.StartupError, match=r"(?s)rank 1 did not start within.*in register.*licence"):
        nbdist.start(3, quiet=True, env=CPU)


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("\nLast error:\nDuplicate GPU detected\nException raised from create", "Duplicate GPU detected"),
        ("\nLast error:\n", "ncclInvalidUsage: This usually reflects invalid usage"),
    ],
)
def test_the_notice_of_a_failed_trial_quotes_nccl_and_not_torch(rest, expected):
    first = "NCCL error in: NCCLUtils.cpp:94, invalid usage\nncclInvalidUsage: This usually reflects invalid usage."
    assert gist(first + rest) == expected


def test_the_users_nccl_conf_chooses_the_interface(leaves_nothing, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=lo\n")
    with nbdist.start(1, quiet=True, env={**CPU, "NCCL_CONF_FILE": str(tmp_path / "nccl.conf")}) as session:
        assert session.run("import os; os.environ['NCCL_SOCKET_IFNAME']").results == {0: "'lo'"}


def test_a_package_is_no_code_of_the_users_wherever_pip_has_put_it(pool, tmp_path):
    (tmp_path / "lib-1.0.dist-info").mkdir()
    (tmp_path / "lib-1.0.dist-info/RECORD").write_text("lib.py,sha256=x,1\nlib-1.0.dist-info/RECORD,,\n")
    (tmp_path / "lib.py").write_text(
        "import asyncio\nasync def serve(): await asyncio.Event().wait()\ntask = asyncio.ensure_future(serve())\n"
        "def call(function): function()"
    )
    (tmp_path / "mine.py").write_text("def fail(): 1 / 0")
    session = pool(2)
    session.run(f"import sys; sys.path.append({str(tmp_path)!r})\nimport lib, mine")
    with pytest.raises(nbdist.HangError) as hang:  # a task of the user's could still post the barrier
        session.run("if rank == 0: dist.barrier()", timeout=PATIENCE)
    with pytest.raises(nbdist.RankError) as error:
        session.run("lib.call(mine.fail)")
    assert hang.value.report.kind == "missing"
    frames = error.value.report.causes[0].frames
    assert [(frame.file, frame.user) for frame in frames[1:]] == [("lib.py", False), (str(tmp_path / "mine.py"), True)]


def test_a_torch_that_cannot_be_imported_is_quoted(leaves_nothing, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError('libcudart.so.13: cannot open shared object file')")
    with pytest.raises(nbdist.StartupError, match=r"(?s)supervisor on localhost exited.*libcudart"):
        nbdist.start(2, quiet=True, env={"PYTHONPATH": str(tmp_path)})


def test_another_build_of_nbdist_is_noticed(leaves_nothing, sabotage):
    message = base64.b64encode(b"cnbdist\nUnheardOf\n.").decode()
    sabotage(f"import sys\nif 'keeper' in sys.orig_argv[-1]: print('@nbdist {message}', flush=True)")
    with pytest.raises(nbdist.StartupError, match=r"(?s)cannot be read.*the same build of nbdist"):
        nbdist.start(1, quiet=True)


def test_an_interpreter_that_is_no_python(leaves_nothing):
    with pytest.raises(nbdist.StartupError, match="exited with status 1"):
        nbdist.start(2, quiet=True, python="false")


def test_the_stop_button_ends_a_start_and_keeps_the_running_pool(notebook):
    notebook.run("%%distributed\nkept = rank")
    before = set(notebook.descendants())
    cell = notebook.attempt("%dist_init -n 3", stop_when=lambda _: len(notebook.descendants()) > len(before) + 1)
    (error,) = [output for output in cell.outputs if output["output_type"] == "error"]
    assert len(error["traceback"]) == 1 and "KeyboardInterrupt: you stopped %dist_init" in cell.text
    assert set(notebook.descendants()) == before
    notebook.run("%%distributed\nassert (kept, world_size) == (rank, 2)")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("%dist_init -n 0", "cannot start 0 ranks"),
        ("%dist_init -g 99", "there is no GPU 99"),
        ("%dist_init --python /no/python", "there is no interpreter at '/no/python'"),
        ("%dist_init --env NAME", "write --env NAME=VALUE"),
        ("%dist_init --start-timeout 0", "must be a positive number"),
        ("%dist_init --hosts 'a;b'", "is no host name"),
        ("%dist_init -n 1024 --start-method spawn", "1024 ranks do not fit"),
        ("%dist_restart 2", "there is no rank 2"),
        ("%%rank 5\npass", "there is no rank 5"),
    ],
)
def test_bad_input_is_one_line_and_the_pool_is_untouched(notebook, line, words):
    if "1024" in line and psutil.virtual_memory().available > 200 << 30:
        pytest.skip("this machine has room for them")
    notebook.run("%%distributed\nkept = rank")
    before = set(notebook.descendants())
    cell = notebook.attempt(line)
    assert cell.status == "error" and words in cell.text and len(cell.text.strip().splitlines()) == 1
    assert set(notebook.descendants()) == before
    notebook.run("%%distributed\nassert kept == rank\ndist.barrier()")


def test_one_host_listens_on_loopback_only(pool):
    session = pool(2)
    session.run("from torch.distributed import rpc\nrpc.init_rpc(f'w{rank}')\ndist.new_group([0, 1])")
    sockets = [found for process in processes_of(session) for found in process.net_connections("inet")]
    session.run("rpc.shutdown()")
    assert sum(found.status == psutil.CONN_LISTEN for found in sockets) >= 10
    addresses = [ipaddress.ip_address(found.laddr.ip) for found in sockets if found.laddr]
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


@pytest.mark.parametrize("key", ["", "0" * 64])
def test_a_message_without_the_key_runs_nothing(pool, key):
    session = pool(2)
    real, replies = engines(session), []
    stranger = EngineClient(real.services, dataclasses.replace(real.keys, signing=key), replies.append)
    try:
        stranger.send("1", real.identities[0], requests.RunCell(10**6, requests.Code("intruded = True", "stranger"), 0))
        # A signed message follows on the same connection: once it is answered, the first has been dealt with.
        stranger._post(lambda: setattr(stranger._session, "key", real.keys.signing.encode()))
        stranger.send("2", real.identities[0], requests.Ping())
        wait_until(lambda: replies)
    finally:
        stranger.close()
    assert session.ranks_that_define("intruded") == []


def test_the_key_is_in_no_command_line_environment_or_file(pool):
    session = pool(2)
    key, files = engines(session).keys.signing, (file for each in processes_of(session) for file in each.open_files())
    folders = {Path(file.path).parent for file in files if file.path.endswith((".stack", ".log"))}
    folders.add(Path(session._connection.place._address).parent)
    assert not any(key in repr((process.cmdline(), process.environ())) for process in processes_of(session))
    session.run("import os\nvariables = repr(os.environ)")
    assert key not in repr(session.pull("variables"))
    assert len(folders) == 3 and all(stat.S_IMODE(folder.stat().st_mode) == 0o700 for folder in folders)
    assert not any(key.encode() in path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file())
