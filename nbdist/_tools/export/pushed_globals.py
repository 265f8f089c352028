"""Follows what pushes have taken to the ranks, and refuses where one namespace cannot mean what two did."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence

from nbdist._tools.export.code import Statement
from nbdist._tools.export.dependencies import Notebook, surely_bound
from nbdist._tools.export.preamble import OWN_TO_A_RANK
from nbdist._tools.export.steps import NotebookStep, OnRanks, PushStep


class PushedGlobals:
    def __init__(self, steps: Sequence[NotebookStep], notebook: Notebook, renamed: Iterable[str]) -> None:
        self._notebook = notebook
        self._ranks = Notebook(steps, OnRanks)
        self._renamed = set(renamed)
        self._read_on_ranks = {name for s in self._ranks.statements for name in s.reads}
        self._latest: dict[str, Statement] = {}
        self.restart()

    def restart(self) -> None:
        self._holds: dict[str, set[str]] = {}
        """For each pushed name, the globals that its code may use."""
        self._own: set[str] = set()
        """The names that were pushed or bound on the ranks. Nothing that comes along with code replaces these."""
        self._maybe_own: set[str] = set()
        self._changed: set[str] = set()
        """The names that the notebook has changed since they went to the ranks."""

    def local(self, statement: Statement, changed: set[str]) -> None:
        self._latest |= dict.fromkeys(statement.binds, statement)
        sent = set(self._holds).union(*self._holds.values())
        self._changed |= (changed - statement.imports) & sent

    def on_ranks(self, step: OnRanks) -> None:
        """Refuse a change that was never pushed.

        The ranks would see it, since a script has one copy of a definition.
        """
        reads = {name for statement in step.statements for name in statement.reads}
        used = reads | self._ranks.captured_by(reads)
        used = used.union(*(self._holds.get(name, ()) for name in self._ranks.reach(reads)))
        if stale := sorted((used & self._changed) - self._renamed):
            raise step.cell.error(
                f"it uses `{stale[0]}`, but the notebook has changed that since it went to the ranks. "
                f"Push `{stale[0]}` again after the change"
            )
        for statement in step.statements:
            self._maybe_own |= statement.binds
            self._own |= surely_bound(statement) if step.ranks is None else set()
            self._own -= {name.id for name, _ in statement.mentions if isinstance(name.ctx, ast.Del)}

    def push(self, step: PushStep) -> set[str]:
        """Note a push, and return the globals that may come along with its code."""
        along = self._notebook.captured_by(step.names) - OWN_TO_A_RANK - set(step.names) - self._own
        watched = self._read_on_ranks.union(*(held for name, held in self._holds.items() if name not in step.names))
        # If no other code reads a global, refreshing it is right whether or not the notebook's push did so.
        refreshed = along & (self._surely_along(step.names) | (along - watched))
        if unsure := sorted((along & self._changed & self._renamed) - refreshed):
            raise step.cell.error(
                f"the notebook has changed `{unsure[0]}`, and only a kernel can tell whether this push takes it along. "
                f"Push `{unsure[0]}` too"
            )
        if step.ranks is None:
            self._changed -= (refreshed - (self._maybe_own - self._renamed)) | set(step.names)
            self._own |= set(step.names)
        self._maybe_own |= set(step.names)
        self._holds |= {name: self._notebook.captured_by([name]) - OWN_TO_A_RANK for name in step.names}
        return along

    def _surely_along(self, names: Iterable[str]) -> set[str]:
        """Return the globals of plain definitions. What a computed value holds cannot be read from its code."""
        found = set[str]()
        seen = set[str]()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in seen and (statement := self._latest.get(name)) and statement.is_inert:
                seen.add(name)
                found |= statement.reads_later
                waiting += statement.reads_later - self._maybe_own
                waiting += (
                    ast.unparse(base) for n in statement.tree.body if isinstance(n, ast.ClassDef) for base in n.bases
                )
        return found
