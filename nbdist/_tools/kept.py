"""`nbdist attach`, `status` and `stop`: a kept pool or a running job, from a terminal."""

from __future__ import annotations

import contextlib

from nbdist import _views
from nbdist._client import joining
from nbdist._errors import OptionError
from nbdist._protocol import clients
from nbdist._protocol.report_text import report_text


def attach(name: str | None) -> None:
    import IPython
    from traitlets.config import Config

    with contextlib.closing(joining.attach_by_name(name)) as connection:  # an error is best shown without a prompt
        lines = ["%load_ext nbdist", f"%dist_attach {connection.name}"]
        if not connection.looked_at:
            lines.append("%dist_mode -e")
    config = Config()
    config.TerminalIPythonApp.display_banner = config.TerminalInteractiveShell.confirm_exit = False
    config.InteractiveShellApp.exec_lines = lines
    IPython.start_ipython([], config=config)


def status(name: str | None) -> None:
    """It marks nothing as seen, so the next client to attach is still shown what was missed."""
    with contextlib.closing(joining.attach_by_name(name)) as connection:
        activity: clients.Activity = connection.ask(clients.GetActivity())
        print(_views.status_view(connection.ask(clients.GetStatus()), connection.pool.description).text)
        print(f"\n{joining.describe_activity(activity)}")
        if activity.jobs:
            print(f"\n{report_text(activity.board)}\n" if activity.board else "")
            print(_views.stacks_view(connection.ask(clients.GetStacks())).text)
        elif activity.last_report:
            print(f"The last cell that failed: {activity.last_report.summary}")
    others = [other for other in joining.all_names() if other != connection.name] if name is None else []
    if others:
        print(f"\nThis is {connection.name}. You also have {', '.join(others)}.")


def stop(name: str) -> None:
    try:
        with joining.forgetting_an_ended_pool():
            connection = joining.attach_by_name(name)
    except joining.PoolHasEnded as error:
        print(f"{name} had already ended: {error.cause}.")
        return
    if connection.looked_at:
        connection.close()
        connection.require_control()
    if not joining.shut_down(connection):
        raise OptionError(f"{name} does not answer, and may still be running. Try again, or see `nbdist ps`")
    print(f"{name} has been shut down.")
