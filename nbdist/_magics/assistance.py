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
from nbdist._protocol.requests import Complete, Inspect, ListNames

_RANKS = re.compile(r"(?:^%%rank|\s-r|\s--ranks=?)\s*((?:[\d,\s\[\]]|-(?=\d))*[\d\]])")
_SOURCE_RANK = re.compile(r"\s--from-rank[\s=]+(\d+)")
_TAKES_THE_RANKS_NAMES = re.compile(
    r"\s*(%dist_(pull|peek|diff|show|save|restore|recover)\s|%%?dist_verify\s|%dist_push\s.*--from-rank\b)"
)
_PUSHES = re.compile(r"\s*%dist_push\s")
_TAKES_WATCH = re.compile(r"\s*(%%distributed|%%rank|%dist_run)\b")
_WATCHED = re.compile(r"""\s--watch(?:=|\s+)(?:(["'])((?:(?!\1).)*)|([^\s"']*))$""")
_NO_NAME = re.compile(r"\s(-[\w-]*|(--to|--from|--from-rank|--ranks|-r)[\s=]+\S*|#.*)$")
_NAME = re.compile(r"""(?<![\w."'\])])([^\W\d]\w*)?$""")
_MAX_RANKS_ASKED = 16
_SECONDS_FOR_NAMES = 1.0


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
        names = self._complete_name(code, cursor)
        if names:
            return names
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

    def _complete_name(self, code: str, cursor: int) -> dict[str, Any] | None:
        """Complete a plain name in a magic's line, with the variables of the side that the magic reads."""
        before = code[:cursor].rpartition("\n")[2]
        name = _NAME.search(before)
        if name is None:
            return None
        if expression_in_a_magic(code, cursor) is not None:
            names = self._names_on_the_ranks(name[0], _line_at(code, cursor))
        elif _PUSHES.match(before) and not _NO_NAME.search(before):
            shell = self._notebook.shell
            names = {each for each in shell.user_ns if each.startswith(name[0]) and each not in shell.user_ns_hidden}
        else:
            return None
        matches = sorted(each for each in names if name[0] or not each.startswith("_"))
        if not matches:
            return None
        start = cursor - len(name[0])
        return {"status": "ok", "matches": matches, "cursor_start": start, "cursor_end": cursor, "metadata": {}}

    def _names_on_the_ranks(self, prefix: str, line: str) -> set[str]:
        """Ask several ranks, since a pipeline's stages have other names. Busy ones answer too."""
        session = self._notebook.session
        if not (session and session.is_alive):
            return set()
        try:
            ranks = session.select(_ranks_in(line))[:_MAX_RANKS_ASKED]
            replies = session.ask_ranks(ListNames(prefix), ranks, _SECONDS_FOR_NAMES)
        except OptionError:  # the line names ranks that the pool does not have
            return set()
        return {name for reply in replies.values() if isinstance(reply, list) for name in reply}

    def _ask_rank(self, code: str, cursor: int, request: Callable[[str, int], Complete | Inspect]) -> tuple[Any, int]:
        """The reply about the code at the cursor, if that is for the ranks and one is free; and where it begins."""
        session = self._notebook.session
        offset, ranks = self._code_for_the_ranks(code, cursor)
        if session and offset is not None:
            with contextlib.suppress(OptionError):
                return session.ask_idle_rank(request(code[offset:], cursor - offset), ranks), offset
        return None, 0

    def _code_for_the_ranks(self, code: str, cursor: int) -> tuple[int | None, list[int] | None]:
        """Return where that code begins, or None if the cursor is not in any, and the ranks that are named for it."""
        start = expression_in_a_magic(code, cursor)
        if start is not None:
            return start, _ranks_in(_line_at(code, cursor))
        lines = code.splitlines(keepends=True)
        index, header = find_header(lines)
        has_body = header[1] != "local" if header else code.lstrip().startswith("%%dist_verify")
        if not has_body:
            return (0 if not header and self._router.sends_to_ranks(lines) else None), None
        offset = sum(map(len, lines[: index + 1]))
        if cursor < offset or not lines[index].endswith("\n"):
            return None, None
        return offset, _ranks_in(lines[index])

    def _hint_at_pull(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        session = self._notebook.session
        name = error.name if isinstance(error, NameError) else None
        if name and session and session.is_alive and (ranks := session.ranks_that_define(name)):
            advice = f"Begin the cell with %%distributed, or copy it with: %dist_pull {name} -r {ranks[0]}"
            if session.only_looks:
                advice = f"Look at it with: %dist_peek {name}"
            print(f"`{name}` exists on {name_ranks(ranks)}, but not in the notebook. {advice}")


def expression_in_a_magic(code: str, cursor: int) -> int | None:
    """If the cursor is where a magic's line takes the ranks' variables, return where the word under it begins."""
    before = code[:cursor].rpartition("\n")[2]
    if _TAKES_WATCH.match(before):
        watched = _WATCHED.search(before)
        return cursor - len(watched[2] or watched[3] or "") if watched else None
    magic = _TAKES_THE_RANKS_NAMES.match(_line_at(code, cursor))
    arguments = re.fullmatch(r"\s*%\S+\s(?:.*\s)?(\S*)", before)
    if not (magic and arguments) or _NO_NAME.search(before):
        return None
    return cursor - len(arguments[1])


def _line_at(code: str, cursor: int) -> str:
    return code[:cursor].rpartition("\n")[2] + code[cursor:].partition("\n")[0]


def _ranks_in(line: str) -> list[int] | None:
    """Return the ranks whose variables a magic's line refers to, or None for all."""
    named = _SOURCE_RANK.search(line) or _RANKS.search(line)
    try:
        return parse_numbers(named[1]) if named else None
    except ValueError:
        return None
