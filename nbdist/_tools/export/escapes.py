"""Replaces IPython's own syntax by plain Python, where that is possible."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from nbdist._tools.export.code import replace_nodes

TRANSPARENT_CELL_MAGICS = ("time", "capture", "prun")
"""These magics run their body once, in the cell's namespace."""

_WITHOUT_EFFECT = re.compile(r"(load_ext|reload_ext) +autoreload|(autoreload|matplotlib|pip|conda|pinfo2?|whos?)\b")
_SETS_A_VARIABLE = re.compile(r"(?:set_)?env (\w+)(?: *=| ) *(\S.*)")
_FOLDER = re.compile(r"""(?:-q +)?(?:(["'])([^"']+)\1|([^-"'\\][^"'\\]*))""")
_EXPANDED = re.compile(r"[{$]")
_PREFIXES = {"run_line_magic": "%", "run_cell_magic": "%%", "system": "!", "getoutput": "!!"}


@dataclass(frozen=True)
class Escape:
    """A magic or a shell command, as IPython's transformer has written it."""

    node: ast.Call
    prefix: str
    name: str
    line: str = ""
    body: str = ""

    def __str__(self) -> str:
        return f"{self.prefix}{self.name} {self.line}".strip()


def escape_of(node: ast.AST) -> Escape | None:
    match node:
        case ast.Expr(value):
            return escape_of(value)
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), method), arguments) if method in _PREFIXES:
            words = [a.value for a in arguments if isinstance(a, ast.Constant) and isinstance(a.value, str)]
            if words and len(words) == len(arguments) <= 3:
                return Escape(node, _PREFIXES[method], *words)
    return None


def escapes_in(tree: ast.AST) -> Iterator[Escape]:
    return (found for node in ast.walk(tree) if isinstance(node, ast.Call) and (found := escape_of(node)))


def plain_python(code: str) -> str:
    """Translate code that IPython has transformed. What has no translation stays a call of `get_ipython`."""
    edits = [(found.node, text) for found in escapes_in(ast.parse(code)) if (text := _translation(found))]
    return replace_nodes(code, edits)


def has_expansion(line: str) -> bool:
    """Return whether IPython would put the values of variables into this line."""
    return bool(_EXPANDED.search(line))


def _translation(escape: Escape) -> str | None:
    if escape.prefix == "!" and not has_expansion(escape.name):
        return f"subprocess.run({escape.name!r}, shell=True)"
    if escape.prefix == "%" and escape.name == "time" and escape.line:
        return plain_python(TransformerManager().transform_cell(escape.line)).strip()
    if escape.prefix == "%" and not has_expansion(escape.line):
        if setting := _SETS_A_VARIABLE.fullmatch(f"{escape.name} {escape.line.strip()}"):
            return f"os.environ[{setting[1]!r}] = {setting[2]!r}"
        if escape.name == "cd" and (folder := _FOLDER.fullmatch(escape.line.strip())):
            path = repr(folder[2] or folder[3])
            return f"os.chdir(os.path.expanduser({path}))" if "~" in path else f"os.chdir({path})"
        if escape.name == "mkdir":
            return f"subprocess.run({f'mkdir {escape.line}'!r}, shell=True)"
    if escape.prefix == "%" and _WITHOUT_EFFECT.match(f"{escape.name} {escape.line}"):
        return f"pass  # {escape}"
    return None
