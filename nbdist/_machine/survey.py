"""Everything about a host that placement needs."""

from __future__ import annotations

import importlib.util
import os
import platform
import runpy
import socket
import sys
from pathlib import Path
from typing import Any

from nbdist._machine import limits, network
from nbdist._protocol.hosts import HostFacts
from nbdist._version import VERSION

_RESPECTED = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "OMP_NUM_THREADS",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
)


def survey_host() -> HostFacts:
    from nbdist._machine.gpus import list_gpus  # only a supervisor and the doctor pay for this import

    torch = _torch_build()
    return HostFacts(
        hostname=socket.gethostname(),
        versions={"python": platform.python_version(), "torch": torch.get("__version__", ""), "nbdist": VERSION},
        cpus=limits.usable_cpus(),
        memory_available=limits.available_memory(),
        gpus=list_gpus(),
        torch_has_cuda=bool(torch.get("cuda")),
        environment={name: os.environ[name] for name in _RESPECTED if name in os.environ},
        loopback="lo" if sys.platform == "linux" else "lo0",
        can_fork=sys.platform == "linux",
        interfaces=network.list_interfaces(),
    )


def _torch_build() -> dict[str, Any]:
    """The contents of torch.version, without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    file = Path(spec.origin).with_name("version.py")
    return runpy.run_path(str(file)) if file.exists() else {"__version__": "unknown"}
