"""The kernel's stand-in for a widget on a rank. All use of ipywidgets' private API is here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
from ipykernel.comm import Comm
from ipywidgets.widgets.widget import _put_buffers

from nbdist._protocol.hosts import Published, Text
from nbdist._protocol.requests import WidgetMessage
from nbdist._views.display_loop import DISPLAY_LOOP
from nbdist._views.outlets import KernelOutlet

_MAX_OUTPUTS = 100
_MAX_STREAM_CHARACTERS = 100_000


class Mirror(ipywidgets.Widget):  # type: ignore[misc]
    """It keeps a copy of the state, because a reloaded page asks the kernel's ipywidgets for that."""

    def __init__(self, opening: Published, outlet: KernelOutlet, send: Callable[[int, WidgetMessage], None] | None):
        self.outlet = outlet
        self._rank = opening.rank
        self._send_to_rank = send
        self._copy: dict[str, Any] = {}
        self._changes: dict[str, Any] = {}
        self._clear_before_next = False
        self._remember(opening.content.get("data") or {}, opening.buffers)
        # A secondary comm publishes nothing itself, so the opening can go out under its cell's header.
        comm = Comm(target_name=opening.content["target_name"], comm_id=opening.content["comm_id"], primary=False)
        outlet.kernel.comm_manager.register_comm(comm)
        super().__init__(comm=comm)
        outlet.send("comm_open", opening.content, opening.metadata, opening.buffers)

    @property
    def is_output(self) -> bool:
        return bool(self._copy.get("_model_name") == "OutputModel")

    def change(self, state: Mapping[str, Any]) -> None:
        self._copy.update(state)
        self._changes.update(state)

    def send_changes(self) -> None:
        changes = self._changes
        self._changes = {}
        if changes:
            self._publish({"method": "update", "state": changes, "buffer_paths": []})

    def forward(self, event: Published) -> None:
        self.outlet.send(event.type, event.content, event.metadata, event.buffers)
        if event.content["data"].get("method") == "update":
            self._remember(event.content["data"], event.buffers)

    def capture(self, event: Text | Published) -> None:
        """Capture output for an Output widget here, since the front end would capture that of every rank."""
        outputs = list(self._copy.get("outputs", ()))
        if isinstance(event, Published) and event.type == "clear_output":
            self._clear_before_next = bool(event.content.get("wait"))
            self.change({} if self._clear_before_next else {"outputs": []})
            return
        if self._clear_before_next:
            outputs = []
            self._clear_before_next = False
        if isinstance(event, Text):
            name = "stderr" if event.stream == "stderr" else "stdout"
            before = outputs.pop()["text"] if outputs and outputs[-1].get("name") == name else ""
            outputs.append(
                {"output_type": "stream", "name": name, "text": (before + event.text)[-_MAX_STREAM_CHARACTERS:]}
            )
        else:
            shown = {"data": event.content["data"], "metadata": event.content.get("metadata") or {}}
            outputs.append({"output_type": "display_data", **shown})
        self.change({"outputs": outputs[-_MAX_OUTPUTS:]})

    def get_state(self, key: object = None, drop_defaults: bool = False) -> dict[str, Any]:
        return dict(self._copy)

    def notify_change(self, change: Any) -> None:
        """Skip ipywidgets' own update, so that only the rank's changes reach the front end."""
        super(ipywidgets.Widget, self).notify_change(change)

    def _remember(self, data: Mapping[str, Any], buffers: tuple[bytes, ...]) -> None:
        self._copy.update(data.get("state") or {})
        with contextlib.suppress(LookupError):
            _put_buffers(self._copy, data.get("buffer_paths") or [], buffers)
        for name in ("_model_name", "_model_module", "_model_module_version"):
            self._trait_values[name] = self._copy.get(name, "")

    def _handle_msg(self, message: Mapping[str, Any]) -> None:
        content = message["content"]
        buffers = tuple(bytes(buffer) for buffer in message.get("buffers") or ())
        data = content.get("data") or {}
        if data.get("method") == "request_state":
            self.send_state()
            return
        if data.get("method") == "update":
            # The front end ignores changes to a value until it has had the echo, under this message's header.
            self.comm.send({**data, "method": "echo_update"}, buffers=list(buffers))
            DISPLAY_LOOP.call(lambda: self._remember(data, buffers))
        if self._send_to_rank:
            self._send_to_rank(self._rank, WidgetMessage("comm_msg", content, buffers))

    def _publish(self, data: Mapping[str, Any]) -> None:
        if self.comm is not None:
            self.outlet.send("comm_msg", {"comm_id": self.model_id, "data": data})
