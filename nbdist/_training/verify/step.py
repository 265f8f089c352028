"""The user's code for a step, compiled so that it can run many times on the same data."""

from __future__ import annotations

import ast
import contextlib
import linecache
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

from nbdist._errors import OptionError
from nbdist._process.scope import Expression
from nbdist._training.looks.look import Look
from nbdist._training.looks.operators import COMMUNICATES
from nbdist._training.looks.reach import Code, Reach
from nbdist._training.looks.stand_ins import USES_AN_ITERATOR


class Step:
    def __init__(self, text: str, file: str, first_line: int, variables: dict[str, Any]) -> None:
        source = "\n" * (first_line - 1) + textwrap.dedent(text)
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        self.variables = variables
        self._file = file
        self._made_names: list[str] = []
        self._tree = ast.parse(source, file)
        self.code = compile(self._tree, file, "exec")

    @property
    def names(self) -> list[str]:
        """The variables that the step's own text reads, and does not assign before that."""
        nodes = [node for node in ast.walk(self._tree) if isinstance(node, ast.Name)]
        first_uses: dict[str, ast.Name] = {}
        for node in sorted(nodes, key=lambda node: (node.lineno, isinstance(node.ctx, ast.Store), node.col_offset)):
            first_uses.setdefault(node.id, node)
        return [name for name, node in first_uses.items() if isinstance(node.ctx, ast.Load) and name in self.variables]

    def run(self) -> None:
        with _explaining_iterators():
            exec(self.code, self.variables)

    def make_data_once(self, in_assignments: bool) -> None:
        """Evaluate each argument that makes a batch, as `next(iter(loader))` does, and put its value in its place.

        The value is a variable whose name is the argument's text. So it is found, and named, as any other batch is.
        """
        made: dict[str, Any] = {}
        for statement in self._tree.body:
            if isinstance(statement, ast.Expr):
                self._make_arguments(statement.value, made)
            elif isinstance(statement, ast.Assign) and in_assignments and self._fetches(statement.value):
                statement.value = self._made(statement.value, made)
        self.code = compile(self._tree, self._file, "exec")
        self.variables.update(made)
        self._made_names = list(made)

    def forget_data(self) -> None:
        for name in self._made_names:
            self.variables.pop(name, None)

    def _fetches(self, node: ast.expr) -> bool:
        """Whether the expression takes or draws data. One that computes with a tensor is a part of the step."""
        values = [self.variables.get(each.id) for each in ast.walk(node) if isinstance(each, ast.Name)]
        computes = any(isinstance(value, (torch.Tensor, dict, tuple, list)) for value in values)
        return isinstance(node, ast.Subscript) or (isinstance(node, ast.Call) and not computes)

    def _make_arguments(self, node: ast.expr, made: dict[str, Any]) -> None:
        if isinstance(node, (ast.Attribute, ast.Starred)):
            self._make_arguments(node.value, made)
        elif isinstance(node, ast.Call):
            self._make_arguments(node.func, made)
            node.args = [self._made(argument, made) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = self._made(keyword.value, made)

    def _made(self, node: ast.expr, made: dict[str, Any]) -> ast.expr:
        """Return a name for the node's value if that is data, and else the node."""
        if isinstance(node, ast.Starred):
            node.value = self._made(node.value, made)
            return node
        if isinstance(node, (ast.Name, ast.Constant, ast.Lambda, ast.GeneratorExp)):
            return node
        expression = Expression(ast.unparse(node))
        if not expression.is_defined_in(self.variables) or expression.names & self._assigned():
            return node
        if _has_weights(Code(expression.code, self.variables)):
            self._make_arguments(node, made)
            return node
        try:
            with _explaining_iterators(), Look() as look:
                value = look.evaluate(expression, self.variables)
        except OptionError as error:
            if str(error) == COMMUNICATES:  # then it is a part of the step
                return node
            raise
        if not any(tensor.dim() for tensor in Reach([value], follows_code=False).of_type(torch.Tensor)):
            return node
        name = expression.text
        while name in made:  # the same text again may draw other numbers
            name += " "
        made[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), node)

    def _assigned(self) -> set[str]:
        names = (node for node in ast.walk(self._tree) if isinstance(node, ast.Name))
        return {node.id for node in names if isinstance(node.ctx, ast.Store)}


@contextlib.contextmanager
def _explaining_iterators() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        if str(error) != USES_AN_ITERATOR:
            raise
        raise OptionError(
            "the step would take items from an iterator for good. Take a batch in a cell of its own, and pass that"
        ) from None


def _has_weights(code: Code) -> bool:
    found = Reach([code])
    return bool(found.modules()) or any(tensor.requires_grad for tensor in found.of_type(torch.Tensor))
