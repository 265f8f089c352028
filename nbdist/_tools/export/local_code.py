"""Writes the notebook's own code, and its pushes, into a script that every rank runs.

Definitions run everywhere. What computes runs once, on rank 0, and a push broadcasts the result: otherwise each rank
would draw other random numbers, and all would download to the same file.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

from nbdist._tools.export import preamble, process_state
from nbdist._tools.export.checks import BUILTINS, statements_of
from nbdist._tools.export.code import Statement, indent, replace_nodes
from nbdist._tools.export.dependencies import Notebook, seeds
from nbdist._tools.export.pushed_globals import PushedGlobals
from nbdist._tools.export.steps import Local, NotebookStep, OnRanks, PushStep, RestartStep


class LocalCodeWriter:
    def __init__(self, steps: Sequence[NotebookStep], rank: str) -> None:
        """`rank` is the expression that gives the rank."""
        self._rank = rank
        self._notebook = Notebook(steps)
        self._renamed = self._choose_names(steps)
        pushed = [name for step in steps if isinstance(step, PushStep) for name in step.names]
        self._two_sided = self._notebook.captured_by(pushed) & set(self._renamed)
        """The globals of pushed code that mean one thing when the notebook calls it, and another when a rank does."""
        self._only_on_rank_0: set[str] = set()
        self._brought: set[str] = set()
        self.pushed_globals = PushedGlobals(steps, self._notebook, self._renamed)
        self._setting_swaps = process_state.setting_swaps(s for _, s in statements_of(steps, OnRanks, Local))
        first_on_ranks = next(index for index, step in enumerate(steps) if isinstance(step, OnRanks))
        interleaved = any(isinstance(step, Local) for step in steps[first_on_ranks:])
        self._swap_random_state = interleaved and any(seeds(s) for _, s in statements_of(steps, OnRanks, Local))

    def local(self, step: Local) -> str:
        lines: list[tuple[bool, str]] = []
        for statement in step.statements:
            changed = statement.binds | self._notebook.may_change(statement)
            self.pushed_globals.local(statement, changed)
            text = self._rename(statement, step)
            if self._runs_everywhere(statement):
                lines += [(False, line) for line in (*self._broadcast(statement.reads_now), text)]
                self._only_on_rank_0 -= statement.binds
                continue
            self._only_on_rank_0 |= changed
            if self._notebook.changes_environment(statement):
                lines.append((False, f"with ranks_follow():\n{indent(self._on_rank_0(text))}"))
            else:
                lines.append((True, text))
        groups = [
            (once, "\n".join(text for _, text in group)) for once, group in itertools.groupby(lines, lambda p: p[0])
        ]
        blocks = [self._on_rank_0(code) if once else code for once, code in groups]
        for index in (index for index, (once, _) in enumerate(groups) if once):
            # Rank 0 may have written a file that the next lines import, a folder that they enter, or the like.
            if index + 2 >= len(groups) or any(word in groups[index + 1][1] for word in ("import", "chdir")):
                blocks[index] += "\nwait_for_all_ranks()"
        swaps = self._setting_swaps if any(statement.calls for statement in step.statements) else []
        return "\n".join([*swaps, *blocks, *swaps])

    def push(self, step: PushStep) -> str:
        along = self.pushed_globals.push(step)
        brought = sorted(along & set(self._renamed))
        named = [name for name in step.names if name in self._renamed or name in self._only_on_rank_0]
        to_all = not (step.scatter or step.ranks)
        constants = [name for name in named if to_all and name in self._renamed and self._notebook.is_immutable(name)]
        # Copy all the values together, so that the objects that they share stay shared.
        targets = {name: name if to_all else f"pushed_{name}" for name in named if name not in constants}
        targets |= {name: name for name in sorted(along & self._only_on_rank_0)}
        targets |= {name: f"pushed_{name}" for name in brought}
        self._only_on_rank_0 -= set(targets) - set(self._renamed)
        lines = [f"{name} = {self._renamed[name]}" for name in constants]
        lines += [self._copy(list(targets.values()), list(targets))] if targets else []
        place = f"{step.ranks}.index({self._rank})" if step.ranks else self._rank
        count = len(step.ranks) if step.ranks else "torch.distributed.get_world_size()"
        on_receivers = [f"bring_along({name!r}, pushed_{name})" for name in brought]
        on_receivers += [f"came_along.pop({name!r}, None)" for name in step.names if name in self._brought]
        assigned = () if to_all else named
        for name in assigned:
            value = f"share_of(pushed_{name}, {place}, {count})" if step.scatter else f"pushed_{name}"
            on_receivers.append(f"{name} = {value}")
        lines += [guarded("\n".join(on_receivers), self._rank, step.ranks)] if on_receivers else []
        self._brought |= set(brought)
        temporary = ", ".join(target for name, target in targets.items() if target != name)
        return "\n".join([*lines, f"del {temporary}"] if temporary else lines)

    def restart(self) -> str:
        """Delete the globals that came with code, since what a later push brings depends on what the ranks have."""
        self.pushed_globals.restart()
        return "\n".join(f"globals().pop({name!r}, None)" for name in sorted(self._two_sided - preamble.PROVIDED))

    def _choose_names(self, steps: Sequence[NotebookStep]) -> dict[str, str]:
        """A variable of the notebook keeps its name, unless the ranks need that name for something else."""
        notebook = self._notebook
        clashes = set(BUILTINS | preamble.PROVIDED).union(*(s.binds for _, s in statements_of(steps, OnRanks)))
        sent = set[str]()
        before_a_restart = set[str]()
        for step in steps:
            if isinstance(step, PushStep):
                along = notebook.captured_by(step.names)
                clashes |= set(step.names) if step.scatter or step.ranks else sent & set(step.names)
                clashes |= before_a_restart & along
                sent |= {*step.names, *along}
            elif isinstance(step, RestartStep):
                before_a_restart |= sent
            elif isinstance(step, Local):
                for statement in step.statements:
                    used = {name for name in notebook.reach(statement.reads_now) if not notebook.is_immutable(name)}
                    clashes |= sent & (statement.binds | used)
        variables = {name for name, bound in notebook.bindings.items() if not any(name in s.definitions for s in bound)}
        taken = set().union(*(s.binds | s.reads for _, s in statements_of(steps, OnRanks, Local)))
        prefix = "notebook_"
        while any(prefix + name in taken for name in variables):
            prefix += "_"
        return {name: prefix + name for name in clashes & variables}

    def _runs_everywhere(self, statement: Statement) -> bool:
        has_function = any(isinstance(node, ast.Lambda) for node in ast.walk(statement.tree))
        if statement.definitions:
            return True
        if process_state.only_changes_environment(statement):
            return not statement.reads_now & self._only_on_rank_0
        return statement.is_inert and (has_function or not statement.reads_now & self._only_on_rank_0)

    def _rename(self, statement: Statement, step: NotebookStep) -> str:
        called = self._notebook.captured_by(statement.reads_now) | (
            set() if statement.is_inert else statement.reads_later
        )
        swapped = {name: self._renamed[name] for name in sorted(called & self._two_sided)}
        renamed = self._renamed.keys() - swapped.keys()
        names = [name for name, later in statement.mentions if not (later and name.id in self._two_sided)]
        edits = [(name, self._renamed[name.id]) for name in names if name.id in renamed]
        misplaced = {name.id for name, _ in edits if ast.get_source_segment(statement.text, name) != name.id}
        declared = {name for node in ast.walk(statement.tree) if isinstance(node, ast.Global) for name in node.names}
        unseen = statement.binds - {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        if stuck := sorted(misplaced | ((declared | unseen) & (renamed - (declared & self._two_sided)))):
            raise step.cell.error(f"the notebook and the ranks each have their own `{stuck[0]}`. Rename one of them")
        text = replace_nodes(statement.text, edits)
        arguments = ", ".join(f"{name}={other!r}" for name, other in swapped.items())
        return f"with notebook_globals({arguments}):\n{indent(text)}" if swapped else text

    def _on_rank_0(self, code: str) -> str:
        code = code.lstrip("\n")
        swapped = f"swap_random_state()\n{code}\nswap_random_state()"
        return guarded(swapped if self._swap_random_state else code, self._rank, [0])

    def _broadcast(self, names: set[str]) -> list[str]:
        """Give every rank these variables of the notebook."""
        lacking = sorted(names & self._only_on_rank_0)
        self._only_on_rank_0 -= names
        return [self._copy([self._renamed.get(name, name) for name in lacking], lacking)] if lacking else []

    def _copy(self, targets: Sequence[str], names: Sequence[str]) -> str:
        values = ", ".join(self._renamed.get(name, name) for name in names)
        values = f"({values})" if len(names) > 1 else values
        return f"{', '.join(targets)} = from_rank_0({values} if {self._rank} == 0 else None)"


def guarded(code: str, rank: str, ranks: Sequence[int] | None) -> str:
    if ranks is None:
        return code
    return f"if {rank} {f'== {ranks[0]}' if len(ranks) == 1 else f'in {tuple(ranks)}'}:\n{indent(code)}"
