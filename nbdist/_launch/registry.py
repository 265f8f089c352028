"""The user's kept pools and running jobs: one JSON file each, which says where to find it. It holds no key."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil

from nbdist._errors import OptionError
from nbdist._launch import slurm_jobs
from nbdist._launch.logs import state_folder
from nbdist._launch.options import check_name
from nbdist._protocol.launcher import Route
from nbdist._version import VERSION

FORMAT_VERSION = 1
VANISHED = "the pool's processes have gone, with its variables, as after a restart of the machine"
_LAUNCHER = "from nbdist._launch.main import main"


@dataclass(frozen=True)
class KeptPool:
    name: str
    address: str
    """The launcher's Unix socket."""
    pid: int
    """The launcher's pid. SIGTERM to it ends the pool."""
    hostname: str = dataclasses.field(default_factory=socket.gethostname)
    nbdist: str = VERSION
    why_ended: str = ""
    """Set once the pool has ended. The entry then stays until the user has been told."""
    version: int = FORMAT_VERSION
    route: Route | None = None
    """For a pool that was started through ssh. The notebook's machine has a copy of its entry."""
    is_kept: bool = True
    """False for a job of `nbdist run` without --keep, which has a name only so that it can be looked at."""
    slurm: slurm_jobs.EnclosingJob | None = None
    port: int = 0
    """Its gateway's port, on all of the `addresses`. Only a pool on a cluster's node has one."""
    addresses: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return path_of(self.name, self.is_kept)

    @property
    def needs_its_gateway(self) -> bool:
        return bool(self.port) and not self.why_ended and self.hostname != socket.gethostname()

    @property
    def needs_ssh(self) -> bool:
        """Whether the pool is on another machine. Host names alone cannot tell, since containers may share one."""
        here = socket.gethostname()
        return self.route is not None and (self.hostname != here or self.route.origin == here)


def path_of(name: str, is_kept: bool = True) -> Path:
    check_name(name)
    return _folder(is_kept) / f"{name}.json"


def _folder(is_kept: bool) -> Path:
    return state_folder() / ("pools" if is_kept else "jobs")


def names(is_kept: bool = True) -> list[str]:
    return sorted(Path(file).stem for file in glob.glob("*.json", root_dir=_folder(is_kept)))


def entries(is_kept: bool) -> list[KeptPool]:
    """The kept pools, or the jobs, without those whose entries are unreadable."""
    found = []
    for name in names(is_kept):
        with contextlib.suppress(OptionError):
            found.append(_read(name, is_kept))
    return [entry for entry in found if entry]


def running_jobs() -> list[KeptPool]:
    """The jobs without --keep. The entries of those that were killed before they could remove them are removed."""
    jobs = entries(is_kept=False)
    ended_in_slurm = slurm_jobs.ended({job.slurm for job in jobs if job.slurm})
    running = []
    for job in jobs:
        is_here = job.hostname == socket.gethostname()
        if job.slurm in ended_in_slurm or (is_here and not job.slurm and not runs_a_launcher(job.pid)):
            with contextlib.suppress(OSError, OptionError):
                release(job)
        else:
            running.append(job)
    return running


def elsewhere() -> list[KeptPool]:
    """The kept pools and jobs on other machines that are not known to have ended."""
    kept = [entry for entry in entries(is_kept=True) if not entry.why_ended]
    ended_in_slurm = slurm_jobs.ended({entry.slurm for entry in kept if entry.slurm})
    running = [entry for entry in kept if entry.slurm not in ended_in_slurm] + running_jobs()
    return [entry for entry in running if entry.hostname != socket.gethostname()]


def read(name: str) -> KeptPool | None:
    return _read(name, is_kept=True) or _read(name, is_kept=False)


def _read(name: str, is_kept: bool) -> KeptPool | None:
    path = path_of(name, is_kept)
    try:
        data = json.loads(path.read_bytes())
        if data["version"] > FORMAT_VERSION:
            raise OptionError(f"the pool {name} was started by a newer nbdist ({data.get('nbdist')}): upgrade this one")
        data["route"] = Route(**data["route"]) if data.get("route") else None
        data["slurm"] = slurm_jobs.EnclosingJob(**data["slurm"]) if data.get("slurm") else None
        data["addresses"] = tuple(data.get("addresses", ()))
        return KeptPool(**{key: value for key, value in data.items() if key in KeptPool.__annotations__})
    except FileNotFoundError:
        return None
    except PermissionError:
        raise OptionError(f"{path} belongs to another user, and only a pool's owner can attach to it") from None
    except OptionError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise OptionError(f"cannot read {path} ({error!r}): remove that file, or choose another name") from None


def by_pid() -> dict[int, KeptPool]:
    """This machine's entries by launcher pid, without those that are unreadable or known to have ended."""
    every = [*entries(is_kept=False), *entries(is_kept=True)]
    return {entry.pid: entry for entry in every if entry.hostname == socket.gethostname() and not entry.why_ended}


def runs_a_launcher(pid: int) -> bool:
    """Whether that process of this machine is a pool's launcher. An ended one's pid may have been given out again."""
    try:
        return _LAUNCHER in "".join(psutil.Process(pid).cmdline()[-1:])
    except psutil.Error:
        return False


def find_ending_by_slurm(entry: KeptPool) -> str:
    """Why the pool has ended, if the Slurm job that it ran in has."""
    if entry.slurm and slurm_jobs.ended([entry.slurm]):
        return f"its Slurm job, {entry.slurm.id}, has ended"
    return ""


def require_ended(entry: KeptPool) -> None:
    """Raise unless a pool whose socket does not answer is known to have ended. Only then may its entry be removed.

    The socket alone proves nothing. In a folder that several machines share, it refuses all but its own machine.
    """
    if entry.hostname != socket.gethostname():
        if find_ending_by_slurm(entry):
            return
        raise OptionError(
            f"the pool {entry.name} was started on {entry.hostname}: attach from there. "
            f"If it has ended, remove {entry.path}"
        )
    if runs_a_launcher(entry.pid) and _listens_at(entry.pid, entry.address):
        raise OptionError(
            f"the pool {entry.name} is still running, but its socket {entry.address} cannot be reached from here. "
            "It has been removed, or this login has a temporary folder of its own. A notebook that is attached "
            f"can still save the pool's variables. `kill {entry.pid}` ends the pool"
        )


def _listens_at(pid: int, address: str) -> bool:
    """The kernel remembers the name under which a socket was bound, even once the file has gone."""
    try:
        process = psutil.Process(pid)
        sockets = getattr(process, "net_connections", None) or process.connections  # its name before psutil 6
        return any(str(each.laddr) == address for each in sockets("unix"))
    except psutil.Error:
        return False


def claim_for_a_job(entry: KeptPool) -> KeptPool:
    """List a job under its id in Slurm, or else its launcher's pid. One Slurm job may run several."""
    first_choice = f"job-{entry.slurm.id if entry.slurm else entry.pid}"
    name = first_choice
    for count in itertools.count(2):
        entry = dataclasses.replace(entry, name=name, is_kept=False)
        with contextlib.suppress(FileExistsError):
            _create(entry)
            break
        name = f"{first_choice}.{count}"
    return entry


def _create(entry: KeptPool) -> None:
    draft = _write_draft(entry)
    try:
        os.link(draft, entry.path)  # unlike a rename, this never replaces another's
    finally:
        os.unlink(draft)


def update(entry: KeptPool) -> None:
    os.replace(_write_draft(entry), entry.path)


def claim(entry: KeptPool) -> None:
    try:
        _create(entry)
    except FileExistsError:
        raise OptionError(f"a pool named {entry.name} has just been started: run this again to attach") from None
    except OSError as error:
        raise OptionError(
            f"cannot keep a pool, since {state_folder()} cannot be written ({error.strerror}): set XDG_STATE_HOME"
        ) from None


def remember(entry: KeptPool) -> None:
    """Register a launcher on another machine. With a shared home folder, its own entry is here already."""
    try:
        claim(entry)
    except OptionError:
        current = read(entry.name)
        if not (current and current.address == entry.address):
            raise


def release(entry: KeptPool, why_ended: str = "") -> None:
    """Remove the entry, or record `why_ended` in it. A newer pool of the same name is left alone."""
    current = _read(entry.name, entry.is_kept)
    if current and (current.address, current.hostname) == (entry.address, entry.hostname):
        if why_ended:
            update(dataclasses.replace(entry, why_ended=why_ended))
        else:
            entry.path.unlink(missing_ok=True)


def _write_draft(entry: KeptPool) -> str:
    state_folder().mkdir(0o700, parents=True, exist_ok=True)
    folder = entry.path.parent
    folder.mkdir(0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=folder, suffix=".draft", delete=False) as file:
        json.dump(dataclasses.asdict(entry), file)
    return file.name
