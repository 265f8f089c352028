"""The check that counts: a real pool, and a real all_reduce."""

from __future__ import annotations

import os
import time

from nbdist._errors import DistributedError, Interrupted, OptionError
from nbdist._launch.options import Options
from nbdist._tools.doctor.patches import Registry
from nbdist._tools.doctor.verdict import Verdict

_SECONDS_TO_REDUCE = 60.0
_CODE = "total = torch.tensor([rank + 1.0], device=device); dist.all_reduce(total); total = total.item()"
_READ_REGISTRY = "from nbdist._torch import patches; registry = patches.installed(), patches.failed()"
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def all_reduce(options: Options, registries: list[Registry]) -> Verdict:
    """Adds each rank's registry of patches to `registries`."""
    from nbdist._client import Session

    began = time.monotonic()
    try:
        with Session(options) as session:
            session.run(_READ_REGISTRY, timeout=_SECONDS_TO_REDUCE)
            registries += [Registry(*each) for each in session.pull("registry")]
            session.run(_CODE, timeout=_SECONDS_TO_REDUCE)
            totals, size, pool = session.pull("total"), session.world_size, session.description
    except Interrupted:
        raise
    except (DistributedError, OptionError, OSError) as error:
        return Verdict("failed", str(error), _fix(options))
    if set(totals) != {expected := size * (size + 1) / 2}:
        fix = "Try again with NCCL_P2P_DISABLE=1. If that passes, the GPUs' direct links are at fault."
        return Verdict("failed", f"{pool} got {totals}, where each should get {expected}.", fix)
    return Verdict("ok", f"{pool} started, added up correctly and ended in {time.monotonic() - began:.1f} s")


def _fix(options: Options) -> str:
    import psutil

    environment, interfaces = {**os.environ, **options.env}, psutil.net_if_addrs()
    for name in _INTERFACES:
        prefixes = tuple(environment.get(name, "").removeprefix("=").split(","))
        if not prefixes[0].startswith("^") and not any(interface.startswith(prefixes) for interface in interfaces):
            return (
                f"{name}={environment[name]} names no interface here. Unset it, or use one of {', '.join(interfaces)}."
            )
    return "Fix the other problems of this list first. On GPUs, NCCL_DEBUG=INFO adds NCCL's own account."
