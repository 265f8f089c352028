"""Reaches a host through the system's ssh, so that aliases, jump hosts and agents work."""

from __future__ import annotations

import dataclasses
import math
import os
import shlex
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nbdist._errors import OptionError
from nbdist._launch import ssh_logins
from nbdist._launch.launchers import SECONDS_TO_HANG_UP, HostLauncher, loss_from_exit, remote_command
from nbdist._launch.options import Options
from nbdist._launch.tether import tethered
from nbdist._protocol.launcher import Loss, RemoteNotebook

_SSH_FAILED = 255
_SECONDS_TO_CONNECT = 20
_SECONDS_BETWEEN_KEEPALIVES = 30

_CHECK = "Check the name and the network, until `{ssh} true` works."
_KEY_REFUSED = ("Permission denied (", "Too many authentication failures")
_REFUSALS = (
    (
        ("HOST IDENTIFICATION HAS CHANGED",),
        "the host key of {name} has changed",
        "Find out why. If the host was reinstalled, remove its old key with `ssh-keygen -R`, and run `{ssh}` once.",
    ),
    (
        ("Host key verification failed",),
        "the host key of {name} is not known yet",
        "Run `{ssh}` once in a terminal, and check the key that it shows.",
    ),
    (
        _KEY_REFUSED,
        "{name} refused the ssh key",
        "nbdist never asks for a password. Use ssh-copy-id or ssh-add, until `{ssh} true` works without a prompt.",
    ),
)
_CAUSES = (
    *_REFUSALS,
    (("Could not resolve hostname",), "the name {name} is unknown", _CHECK),
    (("Connection refused",), "{name} refused the ssh connection", "Check that sshd runs there, on that port."),
    (("connect to host", "during banner exchange"), "{name} cannot be reached by ssh", _CHECK),
    (("configuration option", "Bad owner"), "ssh rejected its configuration for {name}", "Correct that file."),
    (("",), "the ssh connection to {name} ended", ""),
)


@dataclass(frozen=True)
class Ssh:
    """How to reach one host by ssh."""

    name: str
    """The host's name as the user has given it."""
    destination: str
    words: Sequence[str]
    """The command up to the destination, as the user would type it."""

    def __post_init__(self) -> None:
        if shutil.which("ssh") is None:
            here = socket.gethostname()
            raise OptionError(f"there is no ssh on {here}, so {self.name} cannot be reached: install OpenSSH's client")

    @classmethod
    def from_config(cls, name: str, config: str | Path | None) -> Ssh:
        return cls(name, name, ["ssh", "-F", os.path.expanduser(config)] if config else ["ssh"])

    def command(
        self, remote: Sequence[str], seconds_to_connect: float, seconds_of_outage: float, flags: Sequence[str] = ()
    ) -> list[str]:
        settings = {
            "BatchMode": "yes",
            "ConnectTimeout": math.ceil(min(_SECONDS_TO_CONNECT, seconds_to_connect)),
            # A master that is already open is used, but one that we opened would outlive the pool.
            "ControlMaster": "no",
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
            # The link must outlast every outage that the ranks do, whatever the user's own settings.
            "ServerAliveInterval": _SECONDS_BETWEEN_KEEPALIVES,
            "ServerAliveCountMax": math.ceil(min(seconds_of_outage, 1e6) / _SECONDS_BETWEEN_KEEPALIVES) + 1,
        }
        ssh = [*self.words, "-T", "-x", *flags, *(f"-o{name}={value}" for name, value in settings.items())]
        return tethered([*ssh, "--", self.destination, shlex.join(["exec", *remote])], SECONDS_TO_HANG_UP)

    @staticmethod
    def was_refused(loss: Loss) -> bool:
        """Whether the login itself failed, which trying again soon will not change."""
        return any(sign in loss.last_words for signs, _, _ in _REFUSALS for sign in signs)

    def describe_end(self, status: int, output: str, what: str = "supervisor") -> Loss:
        if status != _SSH_FAILED:
            return loss_from_exit(self.name, status, output, what=what)
        words = {"name": self.name, "ssh": shlex.join([*self.words, self.destination])}
        cause = next(cause for cause in _CAUSES if any(sign in output for sign in cause[0]))
        return Loss(cause[1].format(**words), cause[2].format(**words), output)


class SshLauncher(HostLauncher):
    is_remote = True

    def __init__(self, ssh: Ssh, options: Options, notebook_python: str | None = None, flags: Sequence[str] = ()):
        super().__init__(ssh.name)
        self._ssh = ssh
        remote = remote_command(ssh.name, options, notebook_python=notebook_python)
        self._command = ssh.command(remote, options.start_timeout / 2, options.orphan_timeout, flags)

    def find_args(self) -> list[str]:
        return self._command

    def get_env(self) -> dict[str, str]:
        return ssh_environment()

    def describe_end(self, status: int) -> Loss:
        return self._ssh.describe_end(status, self.last_output)


class OnwardSshLauncher(SshLauncher):
    """Reaches a host from the first host, with the settings that the notebook's ssh has for it."""

    def __init__(self, name: str, options: Options, notebook: RemoteNotebook, folder: str) -> None:
        login = notebook.logins[name]
        ssh = Ssh(name, login.hostname, ["ssh", *login.flags])
        super().__init__(ssh, options, notebook.python, ssh_logins.trust_flags(login, folder))
        self._first_host = notebook.route.host
        self._agent = ssh_logins.forwarded_agent(folder)

    def get_env(self) -> dict[str, str]:
        return {**ssh_environment(), **({"SSH_AUTH_SOCK": self._agent} if self._agent else {})}

    def describe_end(self, status: int) -> Loss:
        loss = super().describe_end(status)
        first = self._first_host
        if status != _SSH_FAILED or not loss.advice:
            return loss
        advice = f"{first} runs the coordinator, and logs in to the other hosts itself. On {first}: {loss.advice}"
        if any(sign in loss.last_words for sign in _KEY_REFUSED):
            advice += (
                f" Or lend it your agent, with `ForwardAgent yes` for {first} in the notebook's ssh configuration."
            )
        return dataclasses.replace(loss, summary=f"from {first}, {loss.summary}", advice=advice)


def ssh_environment() -> dict[str, str]:
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach a jump host's ssh
