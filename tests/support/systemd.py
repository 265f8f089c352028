"""Stand-ins for loginctl and systemd-run."""

import os

IN_A_LOGIN = "0::/user.slice/user-1000.slice/session-7.scope\n"
_SYSTEMD_RUN = 'while [ "$1" != -- ]; do shift; done; shift; IN_A_SCOPE=yes exec "$@"'


def fake_systemd(folder, monkeypatch, properties, has_user_manager=True):
    """Put the two commands on the PATH. loginctl prints these properties, whatever it is asked."""
    scripts = {"loginctl": f"echo '{properties}'", "systemd-run": _SYSTEMD_RUN if has_user_manager else "exit 1"}
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o700)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
