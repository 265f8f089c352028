"""Writes the notebook's own code, and its pushes, into a script that every rank runs.

Definitions run everywhere. What computes runs once, on rank 0, and a push broadcasts the result: otherwise each rank
would draw other random numbers, and all would download to the same file.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

from nbdist._tools.export import preamble
from nbdist._tools.export.checks import BUILTINS, statements_of
from nbdist._tools.export.code import Statement, indent, replace_nodes
from nbdist._tools.export.feeding import Notebook, seeds
from nbdist._tools.export.steps import Local, OnRanks, Push, Step


class Carrier:
    def __init__(self, steps: Sequence[Step], rank: str) -> None:
        """`rank` is the expression that gives the rank."""
        self._rank = rank
        self._notebook = Notebook(steps)
        self._pushed = self._notebook.reach(name for step in steps if isinstance(step, Push) for name in step.names)
        self._renamed = self._choose_names(steps)
        self._only_on_rank_0: set[str] = set()
        self._holds: dict[str, set[str]] = {}
        """For each name that has been pushed, the notebook's names that the script does not copy with it."""
        self._outdated: dict[str, str] = {}
        first_on_ranks = next(index for index, step in enumerate(steps) if isinstance(step, OnRanks))
        interleaved = any(isinstance(step, Local) for step in steps[first_on_ranks:])
        self._swap_random_state = interleaved and any(seeds(s) for _, s in statements_of(steps, OnRanks, Local))

    def local(self, step: Local) -> str:
        lines: list[tuple[bool, str]] = []
        for statement in step.statements:
            changed = statement.binds | self._notebook.may_change(statement)
            self._outdated |= {name: min(held & changed) for name, held in self._holds.items() if held & changed}
            once = not self._runs_everywhere(statement)
            if once:
                self._only_on_rank_0 |= changed
            else:
                lines += [(False, line) for line in self._broadcast(statement.reads_now)]
                self._only_on_rank_0 -= statement.binds
            lines.append((once, self._rename(statement, step)))
        groups = [
            (once, "\n".join(text for _, text in group)) for once, group in itertools.groupby(lines, lambda p: p[0])
        ]
        blocks = [self._on_rank_0(code) if once else code for once, code in groups]
        for index in (index for index, (once, _) in enumerate(groups) if once):
            # Rank 0 may have written a file that the next lines import, or that the next cell reads.
            if index + 2 >= len(groups) or "import" in groups[index + 1][1]:
                blocks[index] += "\nwait_for_all_ranks()"
        return "\n".join(blocks)

    def push(self, step: Push) -> str:
        captured = self._notebook.captured_by(step.names) - preamble.OWN_TO_A_RANK
        copied = [name for name in step.names if name in self._renamed or name in self._only_on_rank_0]
        for name in step.names:
            self._outdated.pop(name, None)
            self._holds[name] = self._notebook.captured_by([name]) | ({name} - set(self._renamed))
        if not (step.scatter or step.ranks):
            lines = self._broadcast(captured - (set(copied) - set(self._renamed)))
            self._only_on_rank_0 -= set(copied) - set(self._renamed)
            constants = [name for name in copied if self._notebook.is_immutable(name)]
            lines += [f"{name} = {self._renamed[name]}" for name in constants]
            others = [name for name in copied if name not in constants]
            return "\n".join([*lines, *([self._copy(others, others)] if others else [])])
        sent = [f"pushed_{name}" for name in copied]
        lines = [*self._broadcast(captured), *([self._copy(sent, copied)] if copied else [])]
        place = f"{step.ranks}.index({self._rank})" if step.ranks else self._rank
        count = len(step.ranks) if step.ranks else "torch.distributed.get_world_size()"
        for name, value in zip(copied, sent, strict=True):
            line = f"{name} = share_of({value}, {place}, {count})" if step.scatter else f"{name} = {value}"
            lines += [guarded(line, self._rank, step.ranks), f"del {value}"]
        return "\n".join(lines)

    def check_up_to_date(self, step: OnRanks) -> None:
        """In the notebook, the ranks would still have what was pushed. In a script they would see the change."""
        for name, changed in self._outdated.items():
            if any(name in statement.reads for statement in step.statements):
                raise step.cell.error(
                    f"it uses `{name}`, but the notebook has changed `{changed}` since that was pushed. "
                    f"Push `{name}` again after the change"
                )

    def _choose_names(self, steps: Sequence[Step]) -> dict[str, str]:
        """A variable of the notebook keeps its name, unless the ranks need that name for something else."""
        notebook = self._notebook
        clashes = set(BUILTINS | preamble.PROVIDED).union(*(s.binds for _, s in statements_of(steps, OnRanks)))
        pushed: set[str] = set()
        for step in steps:
            if isinstance(step, Push):
                clashes |= set(step.names) if step.scatter or step.ranks else pushed & set(step.names)
                pushed |= set(step.names)
            elif isinstance(step, Local):
                for statement in step.statements:
                    used = {name for name in notebook.reach(statement.reads) if not notebook.is_immutable(name)}
                    clashes |= pushed & (statement.binds | used)
        clashes |= {name for name in pushed & notebook.captured_by(pushed) if not notebook.is_immutable(name)}
        variables = {name for name, bound in notebook.bindings.items() if not any(name in s.definitions for s in bound)}
        taken = set().union(*(s.binds | s.reads for _, s in statements_of(steps, OnRanks, Local)))
        prefix = "notebook_"
        while any(prefix + name in taken for name in variables):
            prefix += "_"
        return {name: prefix + name for name in clashes & variables}

    def _runs_everywhere(self, statement: Statement) -> bool:
        has_function = any(isinstance(node, ast.Lambda) for node in ast.walk(statement.tree))
        if statement.definitions or any(call.startswith(("sys.path.", "os.chdir")) for call in statement.calls):
            return True
        return statement.is_inert and (has_function or not statement.reads_now & self._only_on_rank_0)

    def _rename(self, statement: Statement, step: Step) -> str:
        # A function that was pushed sees the rank's own `device`, not the notebook's.
        kept = preamble.OWN_TO_A_RANK if statement.binds & self._pushed else ()
        names = [name for name, later in statement.mentions if not (later and name.id in kept)]
        edits = [(name, self._renamed[name.id]) for name in names if name.id in self._renamed]
        misplaced = {name.id for name, _ in edits if ast.get_source_segment(statement.text, name) != name.id}
        declared = {name for node in ast.walk(statement.tree) if isinstance(node, ast.Global) for name in node.names}
        unseen = statement.binds - {name.id for name in names if not isinstance(name.ctx, ast.Load)}
        if stuck := sorted(misplaced | ((declared | unseen) & set(self._renamed))):
            raise step.cell.error(f"the notebook and the ranks each have their own `{stuck[0]}`. Rename one of them")
        return replace_nodes(statement.text, edits)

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
