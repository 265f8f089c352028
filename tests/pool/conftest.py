import os
import subprocess
import sys

import pytest

from support import PATIENCE


@pytest.fixture
def torchrun():
    """Runs a script on ranks that cannot import nbdist or IPython, and returns what they print."""

    def run(script, ranks=2):
        for name in ("nbdist", "IPython"):
            script.with_name(f"{name}.py").write_text(f"raise ImportError('the script must not need {name}')")
        launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        done = subprocess.run(
            [*launch, *loopback, script],
            cwd=script.parent,
            env=environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, f"{done.stderr}\n{script.read_text()}"
        return done.stdout

    return run
