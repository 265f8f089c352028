"""Drives a real kernel's debugger with the requests that JupyterLab sends."""

import itertools
import queue

from support import PATIENCE


class DebugClient:
    def __init__(self, notebook):
        self.notebook = notebook
        self.thread = None
        """The one that is stopped, as the front end knows it."""
        self.events = []
        """The names of the debugger's events so far."""
        self._events = 0
        self._numbers = itertools.count(1)
        self._receive = notebook.client.get_iopub_msg
        notebook.client.get_iopub_msg = self._note_events

    def _note_events(self, **options):
        message = self._receive(**options)
        if message["msg_type"] == "debug_event":
            self.events.append(message["content"]["event"])
        if message["msg_type"] == "debug_event" and message["content"]["event"] in ("stopped", "continued"):
            event, self._events = message["content"], self._events + 1
            self.thread = event["body"]["threadId"] if event["event"] == "stopped" else None
        return message

    def attempt(self, command, **arguments):
        client = self.notebook.client
        content = {"type": "request", "seq": next(self._numbers), "command": command, "arguments": arguments}
        client.control_channel.send(client.session.msg("debug_request", content))
        try:
            return client.get_control_msg(timeout=PATIENCE)["content"]
        except queue.Empty:
            raise AssertionError(f"{command} was not answered") from None

    def request(self, command, **arguments):
        reply = self.attempt(command, **arguments)
        assert reply["success"], reply
        return reply.get("body")

    def turn_on(self):
        self.request("initialize", clientID="jupyterlab", adapterID="python3", pathFormat="path", linesStartAt1=True)
        self.request("attach")

    def turn_off(self):
        self.request("disconnect", restart=False, terminateDebuggee=False)

    def break_at(self, code, *lines, path=None, **more):
        path = str(path or self.request("dumpCell", code=code)["sourcePath"])
        self.request("setBreakpoints", source={"path": path}, breakpoints=[{"line": line, **more} for line in lines])
        return path

    def clear(self):
        for entry in self.request("debugInfo")["breakpoints"]:
            self.break_at("", path=entry["source"])

    def start(self, code, *lines):
        self.break_at(code, *lines)
        return self.notebook.submit(code)

    def frames(self):
        reply = self.attempt("stackTrace", threadId=self.thread) if self.thread else {}
        return reply.get("body", {}).get("stackFrames", [])

    def thread_names(self):
        return [thread["name"] for thread in self.request("threads")["threads"]]

    def wait_at(self, *places):
        """Each place is a frame, such as `rank 0: f:3`. Returns the frames, in that order."""
        seen, asked_at = {}, None

        def has_arrived():
            nonlocal seen, asked_at
            if asked_at != self._events:  # a request causes messages of its own, so ask only after an event
                asked_at, seen = self._events, {f"{frame['name']}:{frame['line']}": frame for frame in self.frames()}
            return sorted(seen) == sorted(places)

        try:
            self.notebook.until(has_arrived)
        except AssertionError as error:
            raise AssertionError(f"the debugger shows {list(seen)}") from error
        return [seen[place] for place in places]

    def move(self, command):
        self.request(command, threadId=1 if command in ("continue", "pause") else self.thread)

    def variables(self, frame, *path):
        reference = self.request("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
        for name in (*path, None):
            found = {
                each["name"]: each for each in self.request("variables", variablesReference=reference)["variables"]
            }
            reference = name and found[name]["variablesReference"]
        return {name: each["value"] for name, each in found.items()}

    def evaluate(self, frame, code):
        return self.request("evaluate", expression=code, frameId=frame["id"], context="repl")["result"]
