"""Reads --hosts and --hostfile."""

from __future__ import annotations

import ipaddress
import json
import re
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.nodes import BatchNode

# ssh pastes the name into ProxyCommand, so it may neither hold shell syntax nor begin with a dash.
NAME = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*", re.ASCII)

_ENTRY = re.compile(r"(?P<name>[^\s:]+)(?:(?: ?: ?| )(?P<count>[^\s=]+))?(?P<settings>(?: [\w-]+=\S*)*)")
_SLOTS = ("slots", "count", "cpu", "max_slots", "max-slots")  # Open MPI's spellings, by precedence
_FORMS = "write `name`, `name:4` or `name slots=4`"
_LARGEST_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class HostSpec:
    name: str
    count: int | None = None
    batch_node: BatchNode | None = None
    """Set if the host has come by itself, as a node of a batch job."""

    @property
    def is_local(self) -> bool:
        """Whether the name plainly means this machine, and so needs no ssh."""
        if self.batch_node:
            return self.batch_node.is_beside_the_leader
        try:
            return ipaddress.ip_address(self.name).is_loopback
        except ValueError:
            own = socket.gethostname().lower()
            return self.name.lower() in ("localhost", own, own.partition(".")[0])


def parse_hosts(hosts: str | Sequence[str] | Mapping[str, int]) -> tuple[HostSpec, ...]:
    if isinstance(hosts, Mapping):
        entries = [f"{name}:{count}" for name, count in hosts.items()]
    else:
        entries = hosts.split(",") if isinstance(hosts, str) else list(map(str, hosts))
    return _read_entries((("--hosts", entry) for entry in entries), "--hosts")


def read_hostfile(path: str | Path) -> tuple[HostSpec, ...]:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise OptionError(f"cannot read the host file {path}: {reason}. Check its path and permissions") from None
    if len(data) > _LARGEST_FILE_BYTES:
        raise OptionError(f"{path} is too large to be a host file: give a text file with one host a line")
    # PowerShell's `>` writes UTF-16. A comment may be in any encoding, and `cat` leaves a BOM in the middle.
    lines = re.split(r"\r\n?|\n", data.decode(json.detect_encoding(data), "replace").replace("\ufeff", ""))
    entries = [(f"{path}, line {number}", line.partition("#")[0]) for number, line in enumerate(lines, 1)]
    if garbled := [place for place, text in entries if "\ufffd" in text]:
        raise OptionError(f"{garbled[0]}: this is neither UTF-8 nor UTF-16 text. Save the file as plain text in UTF-8")
    return _read_entries(entries, str(path))


def with_total(hosts: Sequence[HostSpec], total: int | None) -> tuple[HostSpec, ...]:
    """Spread what -n leaves over among the hosts that have no count of their own."""
    if total is None:
        return tuple(hosts)
    counted = sum(host.count or 0 for host in hosts)
    open_hosts = [host for host in hosts if host.count is None]
    if not open_hosts and counted != total:
        raise OptionError(f"-n asks for {total} ranks, but the hosts' counts add up to {counted}: leave -n out")
    if total < counted + len(open_hosts):
        raise OptionError(f"-n {total} would leave a host without a rank: give at least {counted + len(open_hosts)}")
    each, extra = divmod(total - counted, len(open_hosts) or 1)
    return tuple(HostSpec(host.name, host.count or each + (open_hosts.index(host) < extra)) for host in hosts)


def _read_entries(entries: Iterable[tuple[str, str]], source: str) -> tuple[HostSpec, ...]:
    found: dict[str, list[int | None]] = {}
    for place, text in entries:
        if text.strip():
            host = _read_entry(place, text)
            counts = found.setdefault(host.name, [])
            counts.append(host.count)
            if len(counts) > 1 and any(counts):
                raise OptionError(f"{place}: {host.name} is listed twice. List it once, with its whole count")
    if not found:
        raise OptionError(f"{source} names no host: {_FORMS}")
    # As for mpirun, and in the node files of PBS, a bare name that is repeated counts once each time.
    return tuple(HostSpec(name, counts[0] if len(counts) == 1 else len(counts)) for name, counts in found.items())


def _read_entry(place: str, text: str) -> HostSpec:
    tidy = re.sub(r" ?= ?", "=", " ".join(text.split()))
    entry = _ENTRY.fullmatch(tidy)
    if entry is None:
        raise OptionError(f"{place}: cannot read {tidy[:80]!r}: {_FORMS}")
    if not NAME.fullmatch(entry["name"]):
        raise OptionError(f"{place}: {entry['name'][:80]!r} is no host name: use letters, digits, dots and dashes")
    settings = [setting.lower().split("=", 1) for setting in entry["settings"].split()]
    if unknown := [name for name, _ in settings if name not in _SLOTS]:
        raise OptionError(f"{place}: unknown setting {unknown[0]!r}: {_FORMS}")
    counts = [entry["count"]] if entry["count"] else []
    counts += [value for name, value in settings if name in _SLOTS[:3]]
    if len(counts) > 1:
        raise OptionError(f"{place}: {entry['name']} has two counts: keep one")
    count = next(iter(counts or [value for _, value in settings]), None)
    if count is not None and not re.fullmatch(r"0*[1-9][0-9]{0,5}", count):
        raise OptionError(f"{place}: {count[:80]!r} is no number of ranks for {entry['name']}: {_FORMS}")
    return HostSpec(entry["name"], int(count) if count else None)
