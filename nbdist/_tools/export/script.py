"""Puts the script together."""

from __future__ import annotations

import ast
import collections
import re
import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from nbdist._errors import OptionError
from nbdist._tools.export import checks, prompts
from nbdist._tools.export.code import Statement, replace_nodes
from nbdist._tools.export.dependencies import Notebook
from nbdist._tools.export.local_code import LocalCodeWriter, guarded
from nbdist._tools.export.preamble import IMPORTS, preamble
from nbdist._tools.export.sources import Cell, Source
from nbdist._tools.export.steps import Local, NotebookStep, OnRanks, PoolShape, PushStep, RestartStep

_WAIT_BEFORE_A_BROADCAST = re.compile(r"^wait_for_all_ranks\(\)\n(?=[\w, ]+ = from_rank_0\()", re.MULTILINE)
_ASK_FOR_THE_RANK = ("dist.get_rank()", "torch.distributed.get_rank()")


@dataclass(frozen=True)
class Script:
    origin: str
    pool: PoolShape
    notes: list[str]
    code: str

    def command(self, file: str) -> str:
        gpus = f"CUDA_VISIBLE_DEVICES={','.join(map(str, self.pool.gpu_ids))} " if self.pool.gpu_ids else ""
        if self.pool.several_hosts:
            where = "--nnodes HOSTS --nproc-per-node RANKS_PER_HOST --rdzv-backend c10d --rdzv-endpoint FIRST_HOST"
        else:
            where = f"--standalone --nproc-per-node {self.pool.size or 'RANKS'}"
        return f"{gpus}torchrun {where} {shlex.quote(file)}"

    def text(self, file: str = "train.py") -> str:
        notes = [line for note in self.notes for line in textwrap.wrap(note, 116)]
        header = [f"Exported from {self.origin}. Run it with:", "", f"    {self.command(file)}", "", *notes]
        comments = (f"# {line}".rstrip() for line in "\n".join(header).rstrip().splitlines())
        return "\n".join([*comments, "", self.code])


def write_script(source: Source, every_step: Sequence[NotebookStep], pool: PoolShape) -> Script:
    needed = Notebook(every_step).needed_steps()
    steps = [step for step in every_step if isinstance(step, (OnRanks, PushStep, RestartStep)) or step in needed]
    if not any(checks.statements_of(steps, OnRanks)):
        raise OptionError(f"no cell of {source.name} runs on the ranks. Begin some with %%distributed")
    checks.check(steps, pool)
    rank = "torch.distributed.get_rank()" if any(map(_takes_the_name_rank, steps)) else "rank"
    writer = LocalCodeWriter(steps, rank)
    blocks: dict[Cell, list[str]] = collections.defaultdict(list)
    for step in steps:
        if isinstance(step, OnRanks):
            writer.pushed_globals.on_ranks(step)
            blocks[step.cell].append(_on_ranks(step, rank))
        elif isinstance(step, Local):
            blocks[step.cell].append(writer.local(step))
        elif isinstance(step, PushStep):
            blocks[step.cell].append(writer.push(step))
        elif isinstance(step, RestartStep):
            blocks[step.cell].append(writer.restart())
    local_cells = {step.cell for step in steps if not isinstance(step, OnRanks)}
    codes = {cell: "\n".join(filter(None, parts)).strip("\n") for cell, parts in blocks.items()}
    codes, notes_on_prompts = _unattended(codes)
    body = "\n\n\n".join(f"{_title(cell, cell in local_cells)}\n{code}" for cell, code in codes.items() if code)
    body = _WAIT_BEFORE_A_BROADCAST.sub("", body)
    future, body = _take_future_imports(body)
    whole = Statement(body)
    has_sets = any(isinstance(node, (ast.Set, ast.SetComp)) for node in ast.walk(whole.tree))
    start = preamble(pool, whole.reads, checks.packages_imported_by(whole), has_sets)
    code = f"{future}{start}\n\n{body}\n\ntorch.distributed.destroy_process_group()\n"
    return Script(source.name, pool, _notes(source, every_step, steps) + notes_on_prompts, code)


def _unattended(codes: dict[Cell, str]) -> tuple[dict[Cell, str], list[str]]:
    """Return the cells' code without its calls of a debugger, and notes on those and on any call of input()."""
    definitions = IMPORTS | Statement("\n".join(codes.values())).definitions
    cleaned = {cell: prompts.without_debuggers(code, definitions) for cell, code in codes.items()}
    debugging = [cell.name for cell in codes if cleaned[cell] != codes[cell]]
    asking = [cell.name for cell in codes if prompts.asks_for_input(codes[cell], definitions)]
    notes = []
    if debugging:
        notes.append(f"Left out, since the script would stop there: the debugger's calls in {', '.join(debugging)}.")
    if asking:
        notes.append(f"The script waits for input in {', '.join(asking)}. A batch job has none to give.")
    return cleaned, notes


def _on_ranks(step: OnRanks, rank: str) -> str:
    if not step.statements:
        return ""
    *first, last = step.statements
    texts = [*map(_without_rendezvous, first), _printing_its_value(last) or _without_rendezvous(last)]
    code = guarded("\n".join(texts).lstrip("\n"), rank, step.ranks)
    return code if all(statement.is_inert for statement in step.statements) else f"{code}\nwait_for_all_ranks()"


def _without_rendezvous(statement: Statement) -> str:
    """Drop the calls that make or destroy the default group. They are harmless on a pool, but not in the script."""
    edits = []
    for node in ast.walk(statement.tree):
        if isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            name = ast.unparse(call.func).rpartition(".")[2]
            of_all = not (call.args or call.keywords)
            if name == "init_process_group" or (name == "destroy_process_group" and of_all):
                alone = not statement.text.split("\n")[(node.end_lineno or 0) - 1][node.end_col_offset :].strip()
                remark = f"  # this script calls {name} itself" if alone else ""
                edits.append((node, "pass" + remark))
    return replace_nodes(statement.text, edits)


def _printing_its_value(statement: Statement) -> str | None:
    """Print a last expression, as a cell would show it. A call is left as it is, since most return None."""
    last = statement.tree.body[-1]
    if not isinstance(last, ast.Expr) or isinstance(last.value, (ast.Call, ast.Constant)) or statement.text[-1] == ";":
        return None
    text = ast.get_source_segment(statement.text, last)
    return replace_nodes(statement.text, [(last, f"print({text})")])


def _takes_the_name_rank(step: NotebookStep) -> bool:
    """Return whether the step gives `rank` another meaning, as in `for rank in …` or the rank of a matrix."""
    if isinstance(step, PushStep):
        return "rank" in step.names
    binding = (s for s in step.statements if "rank" in s.binds) if isinstance(step, OnRanks) else ()
    return any(ast.unparse(s.tree).removeprefix("rank = ") not in _ASK_FOR_THE_RANK for s in binding)


def _take_future_imports(body: str) -> tuple[str, str]:
    nodes = [n for n in ast.walk(ast.parse(body)) if isinstance(n, ast.ImportFrom) and n.module == "__future__"]
    lines = "".join(dict.fromkeys(f"{ast.unparse(node)}\n\n" for node in nodes))
    return lines, replace_nodes(body, [(node, "pass") for node in nodes])


def _title(cell: Cell, is_local: bool) -> str:
    title = cell.name.replace("cell", "Cell")
    if is_local:
        title += ", which ran in the notebook"
    return f"# {title}: {cell.heading}" if cell.heading else f"# {title}"


def _notes(source: Source, every_step: Sequence[NotebookStep], steps: Sequence[NotebookStep]) -> list[str]:
    reasons = {cell: cell.left_out for cell in source.cells if cell.left_out}
    unneeded = (step.cell for step in every_step if isinstance(step, Local) and step not in steps)
    reasons |= dict.fromkeys(unneeded, "as the notebook's own code that feeds no push")
    reasons |= {cell: "from the line that failed" for cell in source.cells if cell.failed_at and cell not in reasons}
    names = collections.defaultdict(list)
    for cell, reason in reasons.items():
        names[reason].append(cell.name)
    return [f"Left out {reason}: {', '.join(cells)}." for reason, cells in names.items()]
