"""Finds the notebook's own code that a push depends on. In case of doubt, the code is kept."""

from __future__ import annotations

import ast
import collections
from collections.abc import Iterable, Sequence

from nbdist._tools.export.code import Statement, root_name
from nbdist._tools.export.process_state import changes_environment
from nbdist._tools.export.steps import Local, NotebookStep, OnRanks, PullStep, PushStep

_RANDOM_STATE = "<random state>"
_ENVIRONMENT = "<folder, environment and search path>"
_STAR_IMPORT = "*"
_PACKAGES_WITH_RANDOMNESS = ("torch", "torchvision", "numpy", "random", "scipy", "sklearn", "transformers")
_READ_ONLY_FUNCTIONS = ("print", "display", "len", "type", "repr", "str", "help")
_SESSION_METHODS = ("run", "submit", "push", "push_from")


class Notebook:
    """How the names of the notebook's own namespace, or of the ranks', depend on one another."""

    def __init__(self, steps: Sequence[NotebookStep], side: type[Local | OnRanks] = Local) -> None:
        self._steps = steps
        self._made_from: dict[str, set[str]] = collections.defaultdict(set)
        self._modules: dict[str, str] = {}
        self.bindings: dict[str, list[Statement]] = collections.defaultdict(list)
        self._fillers: dict[str, list[Statement]] = collections.defaultdict(list)
        self.statements = [s for step in steps if isinstance(step, side) for s in step.statements]
        for statement in self.statements:
            self._modules |= {name: statement.definitions[name].partition(".")[0] for name in statement.imports}
            for name in statement.binds:
                self._made_from[name] |= statement.reads
                self.bindings[name].append(statement)
        for statement in self.statements:  # `model.register_forward_hook(hook)` puts code into the model
            if code := statement.reads_later | {name for name in statement.reads_now if self._is_code(name)}:
                for name in _changed_roots(statement) - set(self._modules):
                    self._made_from[name] |= code
                    self._fillers[name].append(statement)

    def reach(self, names: Iterable[str]) -> set[str]:
        """The names, and all that their values may hold on to."""
        found = set()
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name not in found:
                found.add(name)
                waiting += self._made_from.get(name, ())
        return found

    def captured_by(self, names: Iterable[str]) -> set[str]:
        """The globals of the functions and classes that go along with these values."""
        statements = [
            s for name in self.reach(names) for s in (*self.bindings.get(name, ()), *self._fillers.get(name, ()))
        ]
        return {name for statement in statements for name in statement.reads_later} & set(self.bindings)

    def changes_environment(self, statement: Statement) -> bool:
        """Return whether it changes the folder, the environment or the search path, itself or through a function."""
        called = (s for name in self.reach(statement.reads_now) for s in self.bindings.get(name, ()) if s.is_inert)
        return not statement.is_inert and any(map(changes_environment, [statement, *called]))

    def _is_code(self, name: str) -> bool:
        return any(statement.reads_later for statement in self.bindings.get(name, ()))

    def is_immutable(self, name: str) -> bool:
        return all(_binds_constants(statement) for statement in self.bindings.get(name, ()))

    def may_change(self, statement: Statement) -> set[str]:
        """Return the variables that it may change in place, as `optimizer.step()` changes the optimizer's model."""
        if statement.is_inert or all(map(self._is_read_only, statement.tree.body)):
            return set()
        values = {name for name in self.reach(statement.reads_now) if not self.is_immutable(name)}
        return {name for name in values if not any(name in s.definitions for s in self.bindings[name])}

    def needed_steps(self) -> set[Local]:
        self._refuse_the_python_api()
        needed: set[str] = set()
        exported = set()
        for index, step in reversed(list(enumerate(self._steps))):
            if isinstance(step, PushStep):
                if missing := [name for name in step.names if not self._is_bound_before(name, index)]:
                    raise step.cell.error(f"it pushes `{missing[0]}`, which no exported cell assigns before it")
                needed |= {*step.names, *self.captured_by(step.names), _STAR_IMPORT, _ENVIRONMENT}
            elif isinstance(step, OnRanks):
                needed.add(_ENVIRONMENT)
            elif isinstance(step, PullStep) and (pulled := sorted(needed & set(step.names))):
                raise step.cell.error(
                    f"it pulls `{pulled[0]}`, which a later cell sends back. Compute that on the ranks instead"
                )
            elif isinstance(step, Local) and (step.cell.kept or needed & self._effects(step, index)):
                exported.add(step)
                for statement in reversed(step.statements):
                    needed -= surely_bound(statement)
                    needed |= statement.reads | self.captured_by(statement.reads_now)
                    needed |= {_RANDOM_STATE} if self._draws_random_numbers(statement) else set()
        return exported

    def _effects(self, step: Local, index: int) -> set[str]:
        effects = set()
        for statement in step.statements:
            effects |= statement.binds | self.may_change(statement) | self._modules_set_up_by(statement)
            effects |= {_ENVIRONMENT} if self.changes_environment(statement) else set()
            if seeds(statement) or (
                self._draws_random_numbers(statement) and any(map(seeds, self._statements_before(index)))
            ):
                effects.add(_RANDOM_STATE)
        return effects

    def _modules_set_up_by(self, statement: Statement) -> set[str]:
        """Return the modules that the statement configures, as `torch.set_default_dtype(…)` does torch."""
        return _changed_roots(statement) & set(self._modules)

    def _draws_random_numbers(self, statement: Statement) -> bool:
        used = () if statement.is_inert else self.reach(statement.reads_now)
        return any(self._modules.get(name) in _PACKAGES_WITH_RANDOMNESS for name in used) and not all(
            map(self._is_read_only, statement.tree.body)
        )

    def _is_read_only(self, node: ast.stmt) -> bool:
        roots = [root_name(call) for call in ast.walk(node) if isinstance(call, ast.Call)]
        return isinstance(node, ast.Expr) and all(
            r in _READ_ONLY_FUNCTIONS or self._modules.get(r) == "matplotlib" for r in roots
        )

    def _statements_before(self, index: int) -> list[Statement]:
        return [statement for step in self._steps[:index] if isinstance(step, Local) for statement in step.statements]

    def _is_bound_before(self, name: str, index: int) -> bool:
        pulled = any(isinstance(step, PullStep) and name in step.names for step in self._steps[:index])
        return pulled or any(statement.binds & {name, _STAR_IMPORT} for statement in self._statements_before(index))

    def _refuse_the_python_api(self) -> None:
        for step in self._steps:
            if not isinstance(step, Local):
                continue
            for call in (call for statement in step.statements for call in statement.calls):
                origins = {self._modules.get(name) for name in self.reach([call.partition(".")[0]])}
                if "nbdist" in origins and call.rpartition(".")[2] in _SESSION_METHODS:
                    raise step.cell.error(f"`{call}` has no translation. Use %%distributed and %dist_push")


def seeds(statement: Statement) -> bool:
    return any("seed" in call for call in statement.calls)


def _changed_roots(statement: Statement) -> set[str]:
    """Return the names that it may change: `a` for `a.b()` on a line of its own, and for `a.b = c`."""
    nodes = [] if statement.is_inert else list(ast.walk(statement.tree))
    called = {root_name(n.value) for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call)}
    return called | {root_name(n) for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)}


def surely_bound(statement: Statement) -> set[str]:
    """Return the names that it replaces for sure. An import may only add to a package, and a loop may not run."""
    kinds = (ast.Assign, ast.FunctionDef, ast.ClassDef)
    return statement.binds - statement.reads if all(isinstance(n, kinds) for n in statement.tree.body) else set()


def _binds_constants(statement: Statement) -> bool:
    kinds = (ast.Module, ast.Assign, ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop)
    parts = (node for node in ast.walk(statement.tree) if not isinstance(node, (ast.Name, ast.expr_context)))
    return not statement.reads and all(isinstance(node, kinds) for node in parts)
