import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import nbdist
from nbdist._cli import main
from nbdist._launch.options import Options
from nbdist._launch.placement import place
from nbdist._protocol.hosts import Gpu, HostFacts
from support import PATIENCE, is_running, require, wait_until
from support.notebook import Notebook
from support.pools import engines

# It gives up root only after its imports, since the interpreter may lie in root's home.
AS_ANOTHER_USER = """
import json, os, pwd, sys
from nbdist._tools import ps
paths = json.load(sys.stdin)
if sys.argv[1] != "root":
    user = pwd.getpwnam(sys.argv[1])
    os.setgroups([]); os.setgid(user.pw_gid); os.setuid(user.pw_uid)
readable = {}
for path in paths:
    try:
        readable[path] = str(os.listdir(path)) if os.path.isdir(path) else open(path, "rb").read().decode("latin-1")
    except OSError:
        pass
print(json.dumps({"readable": readable, "pools": [pool.pid for pool in ps.own_pools()]}))
"""


def pools_of(capsys, owner):
    capsys.readouterr()
    assert main(["ps", "--json"]) == 0
    return [pool for pool in json.loads(capsys.readouterr().out) if pool["owner_pid"] == owner]


def test_ps_lists_a_pool_with_its_notebook_and_its_pid_ends_it(tmp_path, capsys):
    with Notebook(tmp_path, env={"JPY_SESSION_NAME": "/course/my lesson.ipynb"}) as notebook:
        notebook.run("%load_ext nbdist\n%dist_init -n 3")
        processes = notebook.descendants()
        (pool,) = pools_of(capsys, notebook.process.pid)
        assert (pool["notebook"], pool["ranks"], pool["folder"]) == ("/course/my lesson.ipynb", 3, str(tmp_path))
        assert main(["ps"]) == 0
        (row,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith(f"{pool['pid']} ")]
        assert row.endswith("/course/my lesson.ipynb")

        (launcher,) = [process for process in processes if process.pid == pool["pid"]]
        launcher.send_signal(signal.SIGTERM)
        wait_until(lambda: not any(map(is_running, processes)))
        assert pools_of(capsys, notebook.process.pid) == []


def test_another_user_sees_neither_files_nor_keys_nor_the_pool(tmp_path):
    require(sys.platform == "linux" and os.getuid() == 0, "acting as another user needs root on Linux")
    umask = os.umask(0)  # the worst that a user can have
    try:
        session = nbdist.start(2, quiet=True)
    finally:
        os.umask(umask)
    with session:
        session.run("print('a private result')")
        key, rank = engines(session).keys.signing, psutil.Process(session.status()[0].pid)
        (scratch,) = {os.path.dirname(file.path) for file in rank.open_files() if file.path.endswith(".stack")}
        launcher = rank.parents()[2]
        family = [launcher, *launcher.children(recursive=True)]
        files = [scratch, session._connection.place.log_file, os.path.dirname(session._connection.place._address)]
        files += [f"{top}/{name}" for top, *groups in os.walk(scratch) for group in groups for name in group]
        public = [f"/proc/{process.pid}/{name}" for process in family for name in ("cmdline", "environ")]

        def seen_by(user):
            command, paths = [sys.executable, "-c", AS_ANOTHER_USER, user], json.dumps(files + public)
            return json.loads(subprocess.check_output(command, input=paths, text=True, timeout=PATIENCE))

        owner, other = seen_by("root"), seen_by("nobody")
    assert len(files) > 1 and set(files) <= set(owner["readable"]) and launcher.pid in owner["pools"]
    assert set(other["readable"]) == {path for path in public if path.endswith("cmdline")}
    assert not any(key in text for text in other["readable"].values())
    assert launcher.pid not in other["pools"]


def test_an_idle_pool_ends_and_the_next_cell_says_why(new_notebook):
    new_notebook.run("%load_ext nbdist\n%dist_init -n 2")
    assert "None" in new_notebook.run("import nbdist; print(nbdist.current().options.idle_timeout)").text
    processes = new_notebook.descendants()
    # The cell outlasts the time-out, and is not cut short by it.
    lasts_longer = "import time; time.sleep(3); print('whole')"
    assert (
        "whole"
        in new_notebook.run(f"%dist_init -n 2 --idle-timeout 1.5\n_ = nbdist.current().run({lasts_longer!r})").text
    )
    wait_until(lambda: not any(map(is_running, processes)))

    refused = new_notebook.attempt("%%distributed\nprint(rank)")
    assert refused.status == "error" and "1.5 s without a cell (--idle-timeout)" in refused.text
    assert "Started 2 ranks" in new_notebook.run("%dist_init -n 2").text


def test_ipythons_configuration_can_set_the_idle_timeout(tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text("c.NBDist.idle_timeout = 1800")
    with Notebook(tmp_path, env={"IPYTHONDIR": str(tmp_path)}) as notebook:
        shown = notebook.run("%load_ext nbdist\n%dist_init -n 1\nimport nbdist\nnbdist.current().options.idle_timeout")
    assert "1800" in shown.text


@pytest.mark.parametrize(("options", "chosen"), [(Options(2), ["1", "3"]), (Options(2, gpu_ids=[0, 1]), ["0", "1"])])
def test_free_gpus_are_preferred_unless_some_are_named(options, chosen):
    gpus = [Gpu(index, f"GPU-{index}", memory_used=5 << 20) for index in range(4)]
    gpus[0], gpus[2] = (
        Gpu(0, "GPU-0", memory_used=9 << 30, pids=(1,)),
        Gpu(2, "GPU-2", memory_used=400 << 20, pids=(2,)),
    )
    facts = HostFacts("server", {}, 8, 64 << 30, tuple(gpus), torch_has_cuda=True)
    (share,) = place(options, [(facts, 2)]).shares
    assert [device.token for device in share.devices] == chosen
