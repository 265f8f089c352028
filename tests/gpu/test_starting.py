"""`--backend nccl` on ranks that share a GPU: it runs NCCL, or says why it cannot."""

import os

import psutil
import pytest

import nbdist
from support import is_running, wait_until
from support.pools import in_coordinator

ADD_UP = "total = torch.full((1,), rank + 1.0, device=device)\ndist.all_reduce(total)\ntotal = total.item()"
TRIAL = "from nbdist._coordinator import nccl_trial as trial"
SHARED = {"gpu_ids": [0], "backend": "nccl"}


@pytest.fixture
def in_ranks(gpus, tmp_path):
    """Variables with which each rank runs `code` before it touches its GPU, and its supervisor runs `earlier`."""

    def environment(code, earlier=""):
        (tmp_path / "usercode.py").write_text(code)
        (tmp_path / "sitecustomize.py").write_text(_HOOK + earlier)
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))}

    return environment


_HOOK = """
import faulthandler, importlib.machinery, importlib.util, os, sys
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
stock = faulthandler.register
faulthandler.register = lambda *arguments, **named: (stock(*arguments, **named), __import__("usercode"))
"""


def assert_fell_back(session, capsys, cause):
    text = capsys.readouterr().out
    assert "(gloo)" in text and "NCCL failed its test" in text and cause in text and len(text.splitlines()) == 1, text
    session.run(f"{ADD_UP}\nassert dist.get_backend() == 'gloo'")
    assert session.pull("total") == [3, 3]


@pytest.mark.parametrize("size", [2, 4])
def test_nccl_connects_ranks_that_share_a_gpu_and_their_replacements(nccl_pool, size):
    session = nccl_pool(size, [0])
    session.restart(1)
    session.run(f"{ADD_UP}\nassert dist.group.WORLD._get_backend(device).name() == 'nccl' and gpu_id == 0")
    assert session.pull("total") == [size * (size + 1) / 2] * size


def test_the_trial_leaves_no_trace(gpus, capsys):
    with nbdist.start(2, **SHARED) as session:
        assert "through sockets" in capsys.readouterr().out
        assert session.ranks_that_define("total") == []
        assert session.run("torch.cuda.max_memory_allocated() < 1 << 20").results == {0: "True", 1: "True"}


def test_a_refusal_is_quoted_and_gloo_serves(in_ranks, capsys):
    with nbdist.start(2, **SHARED, env=in_ranks("import os; os.environ.pop('NCCL_HOSTID', None)")) as session:
        assert_fell_back(session, capsys, "raised DistBackendError")


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("import os; os.abort()", "rank 1 was killed by SIGABRT"),
        ("import time; time.sleep(600)", "ranks 0-1 did not finish it within 2 s"),
        ("rank = 7", "the sum was 9, not 3"),
    ],
    ids=["crash", "stall", "wrong sum"],
)
def test_gloo_serves_after_any_other_failure(gpus, monkeypatch, capsys, tmp_path, trouble, cause):
    code = f"{TRIAL}\ntrial._CODE = 'if rank == 1: {trouble}' + trial._CODE"
    code += "\ntrial.TRIAL_TIMEOUT_SECONDS = 2.0" * ("sleep" in trouble)
    monkeypatch.setenv("PYTHONPATH", in_coordinator(tmp_path, code))
    with nbdist.start(2, **SHARED) as session:
        assert_fell_back(session, capsys, cause)


def test_the_stop_button_ends_the_trial(gpus, new_notebook, tmp_path):
    stall = f"import time; open({str(tmp_path / 'stalled')!r}, 'w'); time.sleep(600)"
    path = in_coordinator(tmp_path, f"{TRIAL}\ntrial._CODE = {stall!r}")
    new_notebook.run(f"%load_ext nbdist\nimport os\nos.environ['PYTHONPATH'] = {path!r}")
    cell = new_notebook.attempt(
        "%dist_init -n 2 -g 0 --backend nccl", stop_when=lambda _: (tmp_path / "stalled").exists()
    )
    assert "KeyboardInterrupt" in cell.text
    wait_until(lambda: not any(map(is_running, new_notebook.descendants())))


def test_exclusive_compute_mode_is_named(in_ranks):
    env = in_ranks(
        "import os\nif os.environ['RANK'] == '1': raise RuntimeError('CUDA error: device is busy')",
        "import pynvml; pynvml.nvmlDeviceGetComputeMode = lambda handle: pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS",
    )
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(nbdist.StartupError, match="exclusive compute mode"):
        nbdist.start(2, quiet=True, **SHARED, env=env)
    assert not any(map(is_running, set(psutil.Process().children(recursive=True)) - before))
