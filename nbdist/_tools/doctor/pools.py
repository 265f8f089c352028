"""What earlier pools have left: those that are kept, and the debug logs."""

from __future__ import annotations

import tempfile

from nbdist._launch import logs, registry
from nbdist._tools import ps
from nbdist._tools.doctor.verdict import Verdict


def kept() -> Verdict:
    running = {pool.keep: pool for pool in ps.own_pools() if pool.keep}
    found = [
        f"{name} is running, with {pool.ranks} ranks here" + f" on GPUs {pool.gpus}" * bool(pool.gpus)
        for name, pool in running.items()
    ]
    found += [f"{name} runs elsewhere, or has ended" for name in registry.names() if name not in running]
    if not found:
        return Verdict("ok", "none")
    return Verdict(
        "warning", "\n".join(found), "See `nbdist status NAME`. End one that you have forgotten: `nbdist stop NAME`."
    )


def log_folder() -> Verdict:
    try:
        tempfile.TemporaryFile(dir=logs.make_log_folder()).close()
    except OSError as error:
        finding = f"{logs.log_folder()} cannot be written ({error.strerror}), so logs end with their pools."
        return Verdict("warning", finding, "Set XDG_STATE_HOME to a folder of yours. --keep needs it too.")
    return Verdict("ok", f"each pool logs its transitions in {logs.log_folder()}")
