"""Python source as statements that keep their comments, and the global names that each one uses."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_Located = ast.expr | ast.stmt


class Statement:
    """A top-level statement with the comments above it, or several that share a line."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self.mentions: list[tuple[ast.Name, bool]] = []
        """Each use of a global name, and whether it is inside a function."""
        self._visit(self.tree.body, frozenset(), frozenset(), False)

    @cached_property
    def binds(self) -> set[str]:
        declared = (name for node in ast.walk(self.tree) if isinstance(node, ast.Global) for name in node.names)
        return _bound_by(self.tree.body).union(declared)

    @cached_property
    def reads(self) -> set[str]:
        return self.reads_now | self.reads_later

    @cached_property
    def reads_later(self) -> set[str]:
        return {name.id for name, later in self.mentions if later}

    @cached_property
    def reads_now(self) -> set[str]:
        """The globals that it reads as it runs, without those that its functions read once they are called."""
        updated = [node.target for node in ast.walk(self.tree) if isinstance(node, ast.AugAssign)]
        now = (name for name, later in self.mentions if not later)
        return {name.id for name in now if not isinstance(name.ctx, ast.Store) or name in updated}

    @cached_property
    def definitions(self) -> dict[str, str]:
        """What it binds by import, def or class: the module's path, or the definition's own code."""
        found: dict[str, str] = {}
        for node in _in_scope(self.tree.body):
            if isinstance(node, ast.Import):
                found |= {
                    _bound_name(alias): alias.name if alias.asname else _bound_name(alias) for alias in node.names
                }
            elif isinstance(node, ast.ImportFrom):
                found |= {_bound_name(alias): f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                found[node.name] = ast.unparse(node)
        return found

    @cached_property
    def imports(self) -> set[str]:
        return _bound_by(node for node in _in_scope(self.tree.body) if isinstance(node, (ast.Import, ast.ImportFrom)))

    @cached_property
    def calls(self) -> list[str]:
        """The functions that it calls anywhere, such as `torch.manual_seed`."""
        return [ast.unparse(node.func) for node in ast.walk(self.tree) if isinstance(node, ast.Call)]

    @cached_property
    def is_inert(self) -> bool:
        """Whether it only defines things and calls nothing, so that every process that runs it gets the same result."""
        return all(isinstance(node, _DEFINITIONS) or _assigns_without_calls(node) for node in self.tree.body)

    def _visit(self, nodes: Iterable[ast.AST], own: frozenset[str], enclosing: frozenset[str], later: bool) -> None:
        """Collect the mentions of globals.

        A class's names are `own` but not `enclosing`, as its methods cannot see them.
        """
        for node in nodes:
            if isinstance(node, ast.Name):
                if node.id not in own:
                    self.mentions.append((node, later))
            elif isinstance(node, _FUNCTIONS):
                body = node.body if isinstance(node.body, list) else [node.body]
                self._visit((n for n in ast.iter_child_nodes(node) if n not in body), own, enclosing, later)
                parameters = {n.arg for n in ast.iter_child_nodes(node.args) if isinstance(n, ast.arg)}
                declared = {name for n in _in_scope(body) if isinstance(n, ast.Global) for name in n.names}
                inner = (enclosing | parameters | _bound_by(body)) - declared
                self._visit(body, inner, inner, True)
            elif isinstance(node, ast.ClassDef):
                self._visit([*node.decorator_list, *node.bases, *node.keywords], own, enclosing, later)
                self._visit_class_body(node.body, enclosing, later)
            elif isinstance(node, _COMPREHENSIONS):
                first = node.generators[0]
                self._visit([first.iter], own, enclosing, later)
                inner = enclosing | _bound_by(generator.target for generator in node.generators)
                self._visit(
                    [*(n for n in ast.iter_child_nodes(node) if n is not first), *first.ifs], inner, inner, later
                )
            else:
                self._visit(ast.iter_child_nodes(node), own, enclosing, later)

    def _visit_class_body(self, body: Sequence[ast.stmt], enclosing: frozenset[str], later: bool) -> None:
        own = enclosing
        for node in body:
            if isinstance(node, (ast.Assign, ast.AnnAssign)):  # `size = size` reads the global
                values = [node.value, getattr(node, "annotation", None)]
                self._visit(filter(None, values), own, enclosing, later)
            else:
                self._visit([node], own | _bound_by([node]), enclosing, later)
            own |= _bound_by([node])


def split_statements(code: str) -> list[Statement]:
    lines = code.split("\n")
    body = ast.parse(code).body
    ends = [a.end_lineno or 0 for a, b in itertools.pairwise(body) if a.end_lineno != b.lineno]
    bounds = zip([0, *ends], [*ends, len(lines)], strict=True) if body else ()
    return [Statement("\n".join(lines[start:stop]).rstrip()) for start, stop in bounds]


def replace_nodes(code: str, edits: Iterable[tuple[_Located, str]]) -> str:
    data = code.encode()  # columns count bytes
    starts = [0, 0, *(match.end() for match in re.finditer(b"\n", data))]
    for node, text in sorted(edits, key=lambda edit: (edit[0].lineno, edit[0].col_offset), reverse=True):
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = starts[node.lineno] + node.col_offset
        stop = starts[node.end_lineno] + node.end_col_offset
        data = data[:start] + text.encode() + data[stop:]
    return data.decode()


def indent(code: str) -> str:
    """Indent code by one level, but leave the lines inside strings as they are."""
    strings = [node for node in ast.walk(ast.parse(code)) if isinstance(node, (ast.Constant, ast.JoinedStr))]
    inside = {number for node in strings for number in range(node.lineno, node.end_lineno or 0)}
    return "\n".join(line if n in inside or not line else f"    {line}" for n, line in enumerate(code.split("\n")))


def root_name(node: ast.AST) -> str:
    """Return the name that an expression begins with, such as `a` in `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def _in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from _in_scope([node.iter, *node.ifs])
        elif not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield from _in_scope(ast.iter_child_nodes(node))


def _bound_by(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in _in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(_bound_name(node))
        elif isinstance(name := getattr(node, "name", None) or getattr(node, "rest", None), str):
            names.add(name)  # def, class, except … as, and match's captures
    return names


def _bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _assigns_without_calls(node: ast.stmt) -> bool:
    parts = list(_in_scope([node]))
    changes = any(isinstance(n, (ast.Attribute, ast.Subscript)) and not isinstance(n.ctx, ast.Load) for n in parts)
    calls = any(isinstance(n, (ast.Call, *_COMPREHENSIONS)) for n in parts)
    return isinstance(node, (ast.Assign, ast.AnnAssign)) and not changes and not calls
