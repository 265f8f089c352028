"""Carries over to the first host what the notebook's ssh knows of the others: names, users, ports and host keys.

Jump hosts are left behind, since the hosts of a pool must reach each other directly in any case. So are identities,
and every setting that would relax a check.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ipaddress
import os
import pwd
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.launcher import SshLogin

_SECONDS_TO_ANSWER = 20.0
_LOOKUPS_AT_ONCE = 8
_DEFAULT_PORT = "22"
AGENT_PREFIX = "agent-"


def look_up(ssh: Sequence[str], names: Sequence[str]) -> dict[str, SshLogin]:
    """On the notebook's machine. `ssh` is the command, with the choice of configuration."""
    with concurrent.futures.ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as threads:
        return dict(zip(names, threads.map(lambda name: _look_up(ssh, name), names), strict=True))


def trust_flags(login: SshLogin, folder: str) -> list[str]:
    """On the first host: adds the keys that the user has already accepted to those that are known there."""
    if not login.known_keys:
        return []
    with tempfile.NamedTemporaryFile("w", prefix="known_hosts-", dir=folder, delete=False) as file:
        file.write(login.known_keys)
    own = _settings(["ssh", *login.flags], login.hostname).get("globalknownhostsfile", "").split()
    quoted = '"' + file.name.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return [f"-oGlobalKnownHostsFile={' '.join([quoted, *(path for path in own if path != 'none')])}"]


def forwarded_agent(folder: str) -> str | None:
    """The agent socket of the latest client. The one that the launcher inherited ends with its ssh session."""
    found = []
    for link in Path(folder).glob(f"{AGENT_PREFIX}*"):
        with contextlib.suppress(OSError):  # its client has gone
            found.append((link.stat().st_mtime, os.readlink(link)))
    return max(found)[1] if found else None


def _look_up(ssh: Sequence[str], name: str) -> SshLogin:
    settings = _settings(ssh, name)
    hostname, user, port, alias = (settings.get(key, "") for key in ("hostname", "user", "port", "hostkeyalias"))
    if _is_loopback(hostname):  # the near end of a tunnel, which means nothing on another machine
        hostname = name.rpartition("@")[2]
        port = _DEFAULT_PORT
    files = f"{settings.get('userknownhostsfile', '')} {settings.get('globalknownhostsfile', '')}".split()
    if alias:
        key_names = [alias]
    elif port == _DEFAULT_PORT:
        key_names = [hostname]
    else:
        key_names = [f"[{hostname}]:{port}", hostname]
    keys = "".join(_known_keys(key_name, os.path.expanduser(file)) for key_name in key_names for file in files)
    # For a host that this machine has never logged in to, its own login name says nothing.
    flags = ["-l", user] if keys or "@" in name or user != _own_login() else []
    flags += ["-p", port] if port != _DEFAULT_PORT else []
    flags += [f"-oHostKeyAlias={alias}"] if alias else []
    return SshLogin(hostname, tuple(flags), keys)


def _settings(ssh: Sequence[str], name: str) -> dict[str, str]:
    answer = _run([*ssh, "-G", "-T", "--", name])
    if answer.returncode:
        raise OptionError(f"ssh rejected its configuration for {name}. Correct that file: {answer.stderr.strip()}")
    return {key: value for key, _, value in (line.partition(" ") for line in answer.stdout.splitlines())}


def _known_keys(name: str, file: str) -> str:
    """ssh-keygen also finds hashed names, authorities and revocations."""
    lines = _run(["ssh-keygen", "-F", name, "-f", file]).stdout.splitlines() if os.path.isfile(file) else []
    return "".join(f"{line}\n" for line in lines if not line.startswith("#"))


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_SECONDS_TO_ANSWER
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise OptionError(f"{command[0]} did not answer ({error}): check that OpenSSH's client works") from None


def _is_loopback(hostname: str) -> bool:
    try:
        return ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return hostname == "localhost"


def _own_login() -> str:
    return pwd.getpwuid(os.getuid()).pw_name
