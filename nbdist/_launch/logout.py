"""Lets a kept pool outlast the login that started it, where systemd would end it.

With KillUserProcesses=yes, logind stops a login's scope at its end, whether or not the user lingers
(`session_stop_scope` in systemd's src/login/logind-session.c). A scope under the user's own service manager is spared.
That manager stops after the user's last login, unless the user lingers (`user_may_gc` in logind-user.c).
"""

from __future__ import annotations

import os
import pwd
import re
import socket
import subprocess
from pathlib import Path

_IN_A_SCOPE = ["systemd-run", "--user", "--scope", "--quiet", "--description=nbdist kept pool", "--"]
_SECONDS_TO_ANSWER = 5.0


def command_to_leave_the_session() -> list[str]:
    """The words that run a command outside this login's scope. Empty where that is needless or does not work.

    Where logind kills nothing, the pool stays in the login's scope, which needs no lingering.
    """
    if not (_is_in_a_login() and _logind_kills()):
        return []
    if _output_of(*_IN_A_SCOPE, "true") is None:
        return []
    return _IN_A_SCOPE


def warning() -> str:
    """What the user must do so that this process outlasts the logout. Empty if it does already."""
    host = socket.gethostname()
    if _is_in_a_login() and _logind_kills():
        return (
            f"systemd ends this pool when this login to {host} ends, since `systemd-run --user --scope` does not work "
            "there. Ask the machine's administrator to add you to KillExcludeUsers in logind.conf."
        )
    if _is_under_the_users_manager() and not _user_lingers():
        return f"systemd ends this pool after your last logout from {host}: run `loginctl enable-linger` there."
    return ""


def _control_groups() -> str:
    try:
        return Path("/proc/self/cgroup").read_text()
    except OSError:  # not Linux
        return ""


def _is_in_a_login() -> bool:
    """False in a service, a container or a Slurm job, whose limits a pool must not leave."""
    return bool(re.search(r"/session-[^/]+\.scope$", _control_groups(), re.MULTILINE))


def _is_under_the_users_manager() -> bool:
    return f"/user@{os.getuid()}.service/" in _control_groups()


def _logind_kills() -> bool:
    """Whether logind ends this user's processes with their login, as its `manager_shall_kill` decides."""
    settings = _properties("show-session")  # without a session, these are logind's own
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return False
    if user in settings.get("KillExcludeUsers", "root").split():
        return False
    if settings.get("KillOnlyUsers"):
        return user in settings["KillOnlyUsers"].split()
    return settings.get("KillUserProcesses") == "yes"


def _user_lingers() -> bool:
    """Also true if logind does not say, so that nobody is warned on a guess."""
    return _properties("show-user", str(os.getuid())).get("Linger") != "no"


def _properties(*arguments: str) -> dict[str, str]:
    """What loginctl shows. It leaves out the properties that are empty."""
    lines = (_output_of("loginctl", *arguments) or "").splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line)


def _output_of(*command: str) -> str | None:
    """None if the command is missing or fails."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_SECONDS_TO_ANSWER, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout
