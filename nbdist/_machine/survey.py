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

from nbdist._machine import limits, network, torch_gpus
from nbdist._protocol.hosts import Gpu, HostFacts
from nbdist._version import VERSION

_RESPECTED = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "OMP_NUM_THREADS",
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "ACCELERATE_BYPASS_DEVICE_MAP",
)
_NVIDIA_DEVICE_FILES = ("/dev/nvidiactl", "/dev/nvgpu", "/dev/nvhost-gpu")


def survey_host() -> HostFacts:
    torch = torch_build()
    inherited = {name: os.environ[name] for name in _RESPECTED if name in os.environ}
    own_nccl_conf = os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    return HostFacts(
        hostname=socket.gethostname(),
        versions={"python": platform.python_version(), "torch": torch.get("__version__", ""), "nbdist": VERSION},
        cpus=limits.usable_cpus(),
        memory_available=limits.available_memory(),
        gpus=_find_gpus(torch),
        torch_has_cuda=bool(torch.get("cuda") or torch.get("hip")),
        environment={**_read_nccl_conf(own_nccl_conf), **inherited},
        loopback="lo" if sys.platform == "linux" else "lo0",
        can_fork=sys.platform == "linux",
        interfaces=network.list_interfaces(),
        site_environment=_read_nccl_conf("/etc/nccl.conf"),
        torch_has_rocm=bool(torch.get("hip")),
        torch_has_xpu=bool(torch.get("xpu")),
    )


def _find_gpus(torch: dict[str, Any]) -> tuple[Gpu, ...]:
    from nbdist._machine.gpus import list_gpus  # only a supervisor and the doctor pay for this import

    if torch.get("hip"):
        return torch_gpus.list_gpus(rocm=True)
    gpus = list_gpus()
    if not gpus and torch.get("cuda") and any(map(os.path.exists, _NVIDIA_DEVICE_FILES)):
        return torch_gpus.list_gpus(rocm=False)  # a container can have the driver without NVML
    return gpus


def _read_nccl_conf(path: str) -> dict[str, str]:
    """Read the file as NCCL does: nothing is trimmed, and the first setting of a name stands."""
    try:
        lines = Path(path).read_text(errors="replace").splitlines()
    except OSError:
        return {}
    settings = (line.partition("=") for line in reversed(lines))
    return {name: value for name, _, value in settings if name == "NCCL_SOCKET_IFNAME" and value}


def torch_build() -> dict[str, Any]:
    """The contents of torch.version, without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return {}
    file = Path(spec.origin).with_name("version.py")
    return runpy.run_path(str(file)) if file.exists() else {"__version__": "unknown"}
