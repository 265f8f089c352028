"""A real kernel, driven as a front end drives it."""

import contextlib
import os
import queue
import re
import sys
import tempfile
import time

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from support import PATIENCE

REPORT = "application/vnd.nbdist.report+json"
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


class Cell:
    """One execution: every message that it caused, and the outputs that a notebook would hold after them."""

    def __init__(self):
        self.status = None
        self.idle = False
        self.messages = []
        self.outputs = []
        self.prompts = []
        self._clear_before_next = False

    def receive(self, message):
        kind, content = message["msg_type"], message["content"]
        self.messages.append(message)
        self.idle |= content.get("execution_state") == "idle"
        if kind == "clear_output":
            self._clear_before_next = content["wait"]
            self.outputs = self.outputs if content["wait"] else []
        elif kind in ("stream", "display_data", "execute_result", "error"):
            self.outputs = [*([] if self._clear_before_next else self.outputs), {"output_type": kind, **content}]
            self._clear_before_next = False

    def update_display(self, content):
        for output in self.outputs:
            if output.get("transient", {}).get("display_id") == content["transient"]["display_id"]:
                output["data"] = content["data"]

    @property
    def text(self):
        def text_of(output):
            block = "\n".join(output.get("traceback", ())) or output.get("data", {}).get("text/plain")
            return output.get("text") or (f"{block}\n" if block else "")

        return _COLOURS.sub("", "".join(map(text_of, self.outputs)))

    @property
    def reports(self):
        """Every version that was sent, in order."""
        bundles = (message["content"].get("data", {}) for message in self.messages)
        return [bundle[REPORT] for bundle in bundles if REPORT in bundle]

    @property
    def report(self):
        return self.reports[-1]


class Notebook:
    def __init__(self, folder, env=None, python=sys.executable):
        self.folder = folder
        # Unix sockets reach across namespaces. And Jupyter picks a TCP port before it binds it, which can collide.
        self._sockets = tempfile.TemporaryDirectory(prefix="kernel")
        self.manager = KernelManager(transport="ipc", ip=f"{self._sockets.name}/k")
        command = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        # Under PYTEST_CURRENT_TEST, ipykernel captures output differently than for a user.
        inherited = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(folder), env={**inherited, **(env or {})})
        self.process = psutil.Process(self.manager.provisioner.pid)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self._cells = {}

    def run(self, code, **options):
        """For a cell that must succeed."""
        cell = self.attempt(code, **options)
        assert cell.status == "ok", cell.text
        return cell

    def attempt(self, code, answers=None, stop_when=None):
        """`answers` are typed into the input box. The stop button is pressed once `stop_when(cell)` holds."""
        cell = self.submit(code, allow_stdin=answers is not None)
        self._answers = list(answers or ())
        if stop_when:
            self.until(lambda: cell.idle or stop_when(cell))
            self.manager.interrupt_kernel()
        return self.finish(cell)

    def submit(self, code, allow_stdin=False):
        cell, self._answers = Cell(), []
        self._cells[self.client.execute(code, stop_on_error=False, allow_stdin=allow_stdin)] = cell
        return cell

    def finish(self, cell):
        self.until(lambda: cell.idle)
        while cell.status is None:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            self._cells.get(reply["parent_header"]["msg_id"], Cell()).status = reply["content"]["status"]
        return cell

    def until(self, condition):
        """Take in messages until the condition holds."""
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"stalled, after:\n{[*self._cells.values()][-1].text}"
            try:
                message = self.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                self._answer_prompt()
                continue
            if cell := self._cells.get(message["parent_header"].get("msg_id")):
                cell.receive(message)
            if message["msg_type"] == "update_display_data":
                for cell in self._cells.values():
                    cell.update_display(message["content"])

    def _answer_prompt(self):
        with contextlib.suppress(queue.Empty):
            request = self.client.get_stdin_msg(timeout=0)
            self._cells[request["parent_header"]["msg_id"]].prompts.append(request["content"]["prompt"])
            if self._answers:
                self.client.input(self._answers.pop(0))

    def descendants(self):
        return self.process.children(recursive=True)

    def close(self):
        self.client.stop_channels()
        with contextlib.suppress(RuntimeError):  # a test has killed it
            self.manager.shutdown_kernel(now=True)
        self._sockets.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()
