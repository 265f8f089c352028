"""What the magics of one notebook share: the settings of `%config NBDist`, and the pool."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, magics_class
from traitlets import Bool, Dict, Enum, Float, Int, List, Unicode

from nbdist import _views
from nbdist._client import Session
from nbdist._errors import OptionError
from nbdist._launch.options import Options
from nbdist._protocol.listener import Listener
from nbdist._protocol.requests import WidgetMessage


def _optional(trait: Any, help: str) -> Any:
    return trait(default_value=None, allow_none=True, help=help).tag(config=True)


@magics_class
class NBDist(Magics):
    """Defaults for nbdist's magics."""

    num_processes = _optional(Int, "Ranks to start. By default one per GPU, or two.")
    gpu_ids = _optional(List, "GPUs to use, counted among the visible ones.")
    backend = _optional(Unicode, "The backend of the default group.")
    python = _optional(Unicode, "The interpreter that runs the ranks.")
    env = Dict(help="Environment variables for the ranks.").tag(config=True)
    guard = Bool(True, help="Explain hangs and refuse mismatched operations.").tag(config=True)
    start_method = _optional(Unicode, "fork or spawn. By default fork, where that is safe.")
    start_timeout = Float(Options.start_timeout, help="Seconds that a start may take.").tag(config=True)
    frozen_timeout = Float(Options.frozen_timeout, help="Seconds that a cell waits for a stopped rank.").tag(
        config=True
    )
    idle_timeout = _optional(Float, "Shut the pool down after this many seconds without a cell.")
    keep_timeout = Float(Options.keep_timeout, help="Seconds that a kept pool waits for a client.").tag(config=True)
    hosts = _optional(Unicode, "Machines to reach through ssh, such as 'gpu1:4,gpu2:4'.")
    hostfile = _optional(Unicode, "A file that lists them.")
    ssh_config = _optional(Unicode, "Another configuration file for ssh.")
    timeout = _optional(Float, "Seconds after which a distributed cell is stopped.")
    show = _optional(Unicode, "The ranks whose output is displayed, such as '0'.")
    ignore: List[str] = List(help="The codes of warnings that are not shown, such as 'same-data'.").tag(config=True)
    auto = Bool(False, help="While a pool runs, send plain cells to its ranks.").tag(config=True)
    widgets = Enum(("auto", "always", "never"), "auto", help="'never' gives updating HTML.").tag(config=True)

    shell: InteractiveShell
    session: Session | None = None

    @functools.cached_property
    def page(self) -> _views.Page:
        return _views.Page(self.shell)

    def options(self, **given: Any) -> Options:
        """What was given, over the defaults of `%config`."""
        names = [field.name for field in dataclasses.fields(Options) if self.has_trait(field.name)]
        chosen = {name: value for name, value in given.items() if value is not None}
        chosen["env"] = {**self.env, **chosen.get("env", {})}
        return Options(**{**{name: getattr(self, name) for name in names}, **chosen})

    def start(self, options: Options | str | None) -> Session:
        """Start a pool or attach to one, as `Session` does. The running pool is closed only once the new one is up."""
        session = Session(options, self.listener)
        self.replace_session(session)
        return session

    def replace_session(self, session: Session | None) -> None:
        old = self.session
        self.session = session
        if old is not None:
            try:
                old.close()
            finally:
                _views.close_views()
        if session is None:
            self.page.forget_the_pool()

    def close(self) -> None:
        name = self.session.name if self.session and (self.session.is_alive or self.session.is_detached) else None
        self.replace_session(None)
        if name:
            print(f"Detached from {name}. %dist_attach {name} joins it again.")

    def close_views(self) -> None:
        self.page.close()
        _views.close_views()

    def running_session(self) -> Session:
        if self.session is None:
            raise OptionError("no pool is running: start one with %dist_init")
        self.page.catch_up()
        return self.session

    def session_or_default(self) -> Session:
        """The session, started with the defaults if need be. Raises once after a fault that the user has not seen."""
        if problem := self.page.catch_up():
            self.page.keep_through_a_rerun()
            raise OptionError(
                f"this cell was not run, because an earlier one had failed unseen: {problem.rstrip('.')}. "
                "That is shown above. Run this cell again to go on"
            )
        return self.session or self.start(self.options())

    def listener(self, show: Collection[int] | None = None) -> Listener:
        return self.page.new_listener(show, str(self.widgets), self._send_to_widget)

    def _send_to_widget(self, rank: int, message: WidgetMessage) -> None:
        if self.session is not None:
            self.session.send_to_widget(rank, message)


class MagicGroup(Magics):
    shell: InteractiveShell

    def __init__(self, notebook: NBDist) -> None:
        super().__init__(notebook.shell)
        self.notebook = notebook

    def typed_cells(self) -> list[str]:
        """Return the notebook's inputs by their numbers. The last one is running."""
        history = self.shell.history_manager
        return history.input_hist_raw if history else [""]

    def cell_label(self) -> str:
        return f"In[{len(self.typed_cells()) - 1}]"
