"""GPUs that NVML does not show, such as AMD's, through torch."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys

from nbdist._protocol.hosts import Gpu

_TIMEOUT_SECONDS = 100.0
_MARK = "nbdist-gpus:"
_QUERY = f"""
import sys; sys.path[:] = sys.argv[1:]
import json, torch
found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
print("\\n{_MARK}", json.dumps([(str(gpu.uuid), gpu.name, gpu.total_memory) for gpu in found]))
"""


def list_gpus(rocm: bool) -> tuple[Gpu, ...]:
    """Ask torch in a new process, since one that has used the driver cannot fork ranks any more.

    As with NVML, CUDA_VISIBLE_DEVICES and HIP_VISIBLE_DEVICES hide no GPU here. ROCR_VISIBLE_DEVICES still does.
    """
    environment = {n: v for n, v in os.environ.items() if n not in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")}
    try:
        output = subprocess.run(
            [sys.executable, "-c", _QUERY, *sys.path],
            env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **environment},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
        ).stdout.decode(errors="replace")
        found = json.loads(output.partition(_MARK)[2].partition("\n")[0])
    except (OSError, ValueError, subprocess.TimeoutExpired):  # no driver, or a broken one
        return ()
    # Some of AMD's cards have no serial number, so that their UUIDs are all alike.
    return tuple(
        Gpu(index, f"{socket.gethostname()}/{index}" if rocm else f"GPU-{uuid}", name, memory, measured=False)
        for index, (uuid, name, memory) in enumerate(found)
    )
