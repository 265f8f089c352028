"""Refuses code that would not run in a script, or would mean something else there."""

from __future__ import annotations

import ast
import builtins
import warnings
from collections.abc import Iterator, Sequence

from nbdist._tools.export import preamble, process_state
from nbdist._tools.export.code import Statement
from nbdist._tools.export.dependencies import Notebook
from nbdist._tools.export.escapes import escapes_in
from nbdist._tools.export.steps import Local, NotebookStep, OnRanks, PoolShape, PushStep

# IPython adds to the builtins of the process that runs %dist_export.
BUILTINS = frozenset(dir(builtins)) - {"_", "get_ipython", "display", "__IPYTHON__"}
_SET_BY_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_BIND_UNSEEN = {"*", "exec", "globals"}


def check(steps: Sequence[NotebookStep], pool: PoolShape) -> None:
    for step, statement in statements_of(steps, OnRanks, Local):
        if problem := _problem(statement):
            raise step.cell.error(problem)
    for step, statement in statements_of(steps, Local):
        if problem := _local_problem(statement, pool):
            raise step.cell.error(problem)
    pushed = {name for step in steps if isinstance(step, PushStep) for name in step.names}
    _check_defined(
        list(statements_of(steps, OnRanks)), pushed | Notebook(steps).captured_by(pushed) | preamble.PROVIDED | {"os"}
    )
    _check_defined(list(statements_of(steps, Local)), {"display", "os", "subprocess"})
    _check_definitions(steps)


def statements_of(
    steps: Sequence[NotebookStep], *kinds: type[OnRanks | Local]
) -> Iterator[tuple[NotebookStep, Statement]]:
    return ((step, statement) for step in steps if isinstance(step, kinds) for statement in step.statements)


def packages_imported_by(statement: Statement) -> set[str]:
    nodes = list(ast.walk(statement.tree))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules}


def _problem(statement: Statement) -> str | None:
    if escape := next(escapes_in(statement.tree), None):
        return f"`{escape}` works only in IPython. Write it in plain Python"
    if "get_ipython" in statement.reads:
        return "`get_ipython` works only in IPython"
    if "nbdist" in packages_imported_by(statement):
        return "it imports nbdist, which the script must run without"
    if taken := sorted(statement.binds & preamble.HELPER_NAMES):
        return f"the script needs the name `{taken[0]}` for itself. Choose another"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(statement.tree, "cell", "exec", dont_inherit=True)
    except SyntaxError as error:
        advice = ". Use asyncio.run" if "await" in error.msg or "async" in error.msg else ""
        return f"a script cannot have {error.msg}{advice}"
    return None


def _local_problem(statement: Statement, pool: PoolShape) -> str | None:
    if flag := process_state.precision_flag(statement):
        return (
            f"`{flag}` was set for the notebook alone, and a script cannot keep that from rank 0. Set it on the ranks"
        )
    texts = {node.value for node in ast.walk(statement.tree) if isinstance(node, ast.Constant)}
    taken = [name for name in (*pool.env, *_SET_BY_TORCHRUN) if name in texts]
    if taken and process_state.changes_environment(statement):
        return f"it sets {taken[0]}, of which the ranks have their own value"
    return None


def _check_defined(statements: Sequence[tuple[NotebookStep, Statement]], given: set[str]) -> None:
    known = set(BUILTINS) | given
    for step, statement in statements:
        known |= statement.binds | (statement.reads & _BIND_UNSEEN)
        if (statement.reads | statement.binds) & _BIND_UNSEEN:
            return
        unknown = sorted(statement.reads_now - known)
        if unknown and "NameError" not in statement.reads:
            where = "on the ranks" if isinstance(step, OnRanks) else "in the notebook"
            raise step.cell.error(f"it uses `{unknown[0]}`, which no exported cell before it defines {where}")


def _check_definitions(steps: Sequence[NotebookStep]) -> None:
    """The notebook's variables are renamed where they clash with the ranks'. Its imports and functions are not."""
    on_ranks = [statement for _, statement in statements_of(steps, OnRanks)]
    for step, statement in statements_of(steps, Local):
        for name, meaning in statement.definitions.items():
            others = {other.definitions.get(name) for other in on_ranks if name in other.binds}
            others |= {preamble.IMPORTS.get(name)} if name in {*preamble.IMPORTS, *preamble.OWN_TO_A_RANK} else set()
            if others - {meaning} and name != "*":
                raise step.cell.error(
                    f"`{name}` means one thing in the notebook and another on the ranks, and a script has only one "
                    "namespace. Rename one of them"
                )
