"""Runs one of torch's or accelerate's installed tests on a rank: in a cell, or under torchrun as a script."""

import importlib
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
import unittest
from pathlib import Path

import torch.distributed as dist

SCRIPTS = "accelerate.test_utils.scripts"
SECONDS = 120
"""After which a test counts as failed."""


def torch_tests():
    return [name for name in dir(_torch_class()) if name.startswith("test_")]


def run(name, folder):
    """`passed` or `skipped`; a failure is raised. `folder` is new, and the same on every rank."""
    folder = Path(folder)
    for part in ("barrier", "test_dir", "init_dir"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    os.environ["TEMP_DIR"] = str(folder)
    if name.startswith(SCRIPTS):
        os.environ["ACCELERATE_USE_CPU"], sys.argv = "true", [name]
        runpy.run_module(name, run_name="__main__")
        return "passed"
    return _run_torch_test(name, folder)


def _torch_module():
    os.environ.update(BACKEND="gloo", INIT_METHOD="file://")
    return importlib.import_module("torch.testing._internal.distributed.distributed_test")


def _torch_class():
    module = _torch_module()
    return type("Case", (module.TestDistBackend, module.DistributedTest._DistTestBase), {})


def _run_torch_test(name, folder):
    module, case = _torch_module(), _torch_class()(name)
    case.rank, case.file_name = dist.get_rank(), str(folder / "store")
    module.INIT_METHOD, module.Barrier.barrier_id = f"file://{folder}/init_dir/store", 0
    importlib.import_module("torch.testing._internal.common_utils").set_rng_seed(1234)
    dist.barrier()
    try:
        getattr(case, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as exit:
        if exit.code not in [skip.exit_code for skip in module.TEST_SKIPS.values()]:
            raise
        return "skipped"
    return "passed"


def _under_torchrun(root, names):
    """Each test has a forked process and a new default group, as in torch's own runner, but for the imports."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def await_all(name):
        while not all((root / f"{name}.{peer}").exists() for peer in range(size)):
            time.sleep(0.01)

    if not all(name.startswith(SCRIPTS) for name in names):
        _torch_module()
    for name in names:
        if (child := os.fork()) == 0:
            signal.alarm(SECONDS)
            try:
                dist.init_process_group("gloo", f"file://{root}/{name}.store", rank=rank, world_size=size)
                outcome = run(name, root / name)
            except BaseException:
                outcome = traceback.format_exc()
            (root / f"{name}.{rank}").write_text(outcome)
            if outcome in ("passed", "skipped"):  # its exit would close connections that the others still use
                await_all(name)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            (root / f"{name}.{rank}").write_text("It died, or took too long.")
        await_all(name)


def outcomes_under_torchrun(root, names, size):
    """`passed`, `skipped`, or what went wrong."""
    root.mkdir()
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={size}", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, *launch, __file__, root, *names], env=environment, check=True, capture_output=True)
    return {name: worst((root / f"{name}.{rank}").read_text() for rank in range(size)) for name in names}


def worst(outcomes):
    return max(outcomes, key=lambda outcome: (outcome != "passed", outcome != "skipped"))


if __name__ == "__main__":
    _under_torchrun(Path(sys.argv[1]), sys.argv[2:])
