"""The `run` script, given a torch that is only a version file, and a `make` that does nothing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from emulator.checks.ranks import needs_emulator
from emulator.find_torch import HEADERS

pytestmark = needs_emulator
RUN = Path(__file__).parents[1] / "run"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "make").write_text("#!/bin/sh\n")
    (tmp_path / "make").chmod(0o755)

    def run(version="2.14.1", cuda="13.0", site="site", **settings):
        for folder in ("torch", *HEADERS):
            (tmp_path / site / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / site / "torch/__init__.py").touch()
        (tmp_path / site / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}")
        environment = {
            "PATH": f"{tmp_path}:{os.environ['PATH']}",
            "PYTHON": sys.executable,
            "PYTHONPATH": str(tmp_path / site),
            "GPU_EMULATOR_BUILD": str(tmp_path / "build"),
        }
        return subprocess.run([RUN, "1", "true"], env=environment | settings, capture_output=True, text=True)

    return run


def test_the_build_goes_stale_only_when_torch_changes(run, tmp_path):
    def makes_stale(**torch):
        os.utime(stamp, (0, 0))
        assert run(**torch).returncode == 0
        return stamp.stat().st_mtime > 0

    stamp = tmp_path / "build/torch.txt"
    run()
    assert not makes_stale()
    assert makes_stale(version="2.15.0")
    assert makes_stale(version="2.15.0", site="elsewhere")


@pytest.mark.parametrize("cuda", [None, "12.8"])
def test_another_build_of_torch_is_refused(run, cuda):
    result = run(cuda=cuda)
    assert result.returncode == 1 and "needs torch's CUDA 13 wheel" in result.stderr


def test_a_missing_compiler_is_named(run):
    result = run(CXX="missing++")
    assert result.returncode == 1 and "missing++ is missing" in result.stderr
