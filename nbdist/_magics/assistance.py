"""Completion and help from a rank's variables, and a hint when the notebook lacks a name that the ranks have."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from nbdist._errors import OptionError
from nbdist._magics.notebook import NBDist
from nbdist._magics.routing import Router, find_header
from nbdist._protocol.ranks import name_ranks, parse_numbers
from nbdist._protocol.requests import Complete, Inspect

_RANKS = re.compile(r"(?:^|\s-r|\s--ranks=?)\s*((?:[\d,\s\[\]]|-(?=\d))*[\d\]])")


class Assistance:
    def __init__(self, notebook: NBDist, router: Router) -> None:
        self._notebook = notebook
        self._router = router

    def install(self, undo: contextlib.ExitStack) -> None:
        shell = self._notebook.shell
        shell.events.register("post_run_cell", self._hint_at_pull)
        undo.callback(shell.events.unregister, "post_run_cell", self._hint_at_pull)
        if kernel := getattr(shell, "kernel", None):
            for name, wrapper in (("do_complete", self._complete), ("do_inspect", self._inspect)):
                setattr(kernel, name, functools.partial(wrapper, getattr(kernel, name)))
                undo.callback(vars(kernel).pop, name, None)

    def _complete(self, locally: Callable[..., Any], code: str, cursor: int) -> Any:
        reply, offset = self._ask_rank(code, cursor, Complete)
        if not (reply and reply["matches"]):
            return locally(code, cursor)
        for span in (reply, *reply["metadata"].get("_jupyter_types_experimental", ())):
            span.update(
                {key: span[key] + offset for key in ("cursor_start", "cursor_end", "start", "end") if key in span}
            )
        return reply

    def _inspect(self, locally: Callable[..., Any], code: str, cursor: int, detail: int = 0, *rest: Any) -> Any:
        reply, _ = self._ask_rank(code, cursor, lambda body, place: Inspect(body, place, detail))
        return reply if reply and reply["found"] else locally(code, cursor, detail, *rest)

    def _ask_rank(self, code: str, cursor: int, request: Callable[[str, int], Complete | Inspect]) -> tuple[Any, int]:
        """The reply about the cell's body, if that runs on the ranks and one is free; and where the body begins."""
        lines = code.splitlines(keepends=True)
        session = self._notebook.session
        index, header = find_header(lines)
        offset = sum(map(len, lines[: index + 1])) if header else 0
        on_ranks = header[1] != "local" if header else self._router.sends_to_ranks(lines)
        if not (session and on_ranks) or cursor < offset or (header and offset == len(code) and code[-1] != "\n"):
            return None, 0
        ranks = None
        with contextlib.suppress(ValueError):
            named = _RANKS.search(lines[index][header.end() :]) if header else None
            ranks = parse_numbers(named[1]) if named else None
        with contextlib.suppress(OptionError):
            return session.ask_idle_rank(request(code[offset:], cursor - offset), ranks), offset
        return None, 0

    def _hint_at_pull(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        session = self._notebook.session
        name = error.name if isinstance(error, NameError) else None
        if name and session and session.is_alive and (ranks := session.ranks_that_define(name)):
            advice = f"Begin the cell with %%distributed, or copy it with: %dist_pull {name} -r {ranks[0]}"
            if session.only_looks:
                advice = f"Look at it with: %dist_peek {name}"
            print(f"`{name}` exists on {name_ranks(ranks)}, but not in the notebook. {advice}")
