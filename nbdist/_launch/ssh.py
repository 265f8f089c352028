"""Reaches a host through the system's ssh, so that aliases, jump hosts and agents work."""

from __future__ import annotations

import math
import os
import shlex
import shutil

from nbdist._errors import OptionError
from nbdist._launch.launchers import SECONDS_TO_HANG_UP, HostLauncher, Loss, remote_command
from nbdist._launch.options import Options
from nbdist._launch.tether import tethered

_SSH_FAILED = 255
_SECONDS_TO_CONNECT = 20
_SECONDS_BETWEEN_KEEPALIVES = 30

_CHECK = "Check the name and the network, until `{ssh} true` works."
_CAUSES = (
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
        ("Permission denied (", "Too many authentication failures"),
        "{name} refused the ssh key",
        "nbdist never asks for a password. Use ssh-copy-id or ssh-add, until `{ssh} true` works without a prompt.",
    ),
    (("Could not resolve hostname",), "the name {name} is unknown", _CHECK),
    (("Connection refused",), "{name} refused the ssh connection", "Check that sshd runs there, on that port."),
    (("connect to host", "during banner exchange"), "{name} cannot be reached by ssh", _CHECK),
    (("configuration option", "Bad owner"), "ssh rejected its configuration for {name}", "Correct that file."),
    (("",), "the ssh connection to {name} ended", ""),
)


class SshLauncher(HostLauncher):
    is_remote = True

    def __init__(self, name: str, options: Options) -> None:
        super().__init__(name)
        if shutil.which("ssh") is None:
            raise OptionError(f"there is no ssh on this machine, so {name} cannot be reached: install OpenSSH's client")
        self._options = options
        self._ssh = ["ssh", "-F", os.path.expanduser(options.ssh_config)] if options.ssh_config else ["ssh"]

    def find_args(self) -> list[str]:
        options = self._options
        settings = {
            "BatchMode": "yes",
            "ConnectTimeout": math.ceil(min(_SECONDS_TO_CONNECT, options.start_timeout / 2)),
            # A master that is already open is used, but one that we opened would outlive the pool.
            "ControlMaster": "no",
            "ClearAllForwardings": "yes",
            "RemoteCommand": "none",
            # The link must outlast every outage that the ranks do, whatever the user's own settings.
            "ServerAliveInterval": _SECONDS_BETWEEN_KEEPALIVES,
            "ServerAliveCountMax": math.ceil(min(options.orphan_timeout, 1e6) / _SECONDS_BETWEEN_KEEPALIVES) + 1,
        }
        flags = [f"-o{name}={value}" for name, value in settings.items()]
        command = shlex.join(["exec", *remote_command(self.name, options)])
        return tethered([*self._ssh, "-T", "-x", *flags, "--", self.name, command], SECONDS_TO_HANG_UP)

    def get_env(self) -> dict[str, str]:
        return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}  # BatchMode does not reach a jump host's ssh

    def describe_end(self, status: int) -> Loss:
        if status != _SSH_FAILED:
            return super().describe_end(status)
        output, words = self.last_output, {"name": self.name, "ssh": shlex.join([*self._ssh, self.name])}
        _, summary, advice = next(cause for cause in _CAUSES if any(sign in output for sign in cause[0]))
        return Loss(summary.format(**words), advice.format(**words), output)
