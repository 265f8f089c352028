"""Imports point one way: see docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

import nbdist

PACKAGE = Path(nbdist.__file__).parent
BASE = {"_protocol", "_errors", "_version"}
ON_A_HOST = BASE | {"_process", "_torch", "_transport", "_machine"}
MAY_IMPORT = {
    "_version": set(),
    "_protocol": set(),
    "_errors": {"_protocol"},
    "_diagnosis": {"_protocol"},
    "_machine": BASE,
    "_views": BASE,
    "_process": BASE,
    "_torch": BASE | {"_process"},
    "_transport": {"_protocol", "_torch"},
    "_guard": ON_A_HOST,
    "_training": ON_A_HOST | {"_guard", "_diagnosis"},
    "_rank": ON_A_HOST | {"_guard", "_diagnosis", "_training"},
    "_host": ON_A_HOST | {"_guard", "_rank"},
    "_launch": BASE | {"_transport", "_machine"},
    "_coordinator": BASE | {"_transport", "_launch", "_diagnosis"},
    "_client": BASE | {"_transport", "_launch"},
    "_magics": BASE | {"_process", "_transport", "_client", "_launch", "_views"},
    "_tools": BASE | {"_client", "_launch", "_machine", "_magics", "_views", "_torch"},
    "_extension": {"_magics", "_tools", "_client"},
    "_cli": BASE | {"_tools"},
    "__main__": {"_cli"},
    "testing": BASE | {"_client", "_launch", "_views"},
    "exercises": BASE | {"_guard", "_torch"},
    "__init__": BASE | {"_client", "_launch", "_views", "_extension"},
}


def imports(statements):
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def modules():
    for file in PACKAGE.rglob("*.py"):
        yield file, file.relative_to(PACKAGE).parts[0].removesuffix(".py"), ast.parse(file.read_text())


def test_each_layer_imports_only_those_below_it():
    wrong = [
        f"{file}: {name}"
        for file, layer, tree in modules()
        for name in imports(ast.walk(tree))
        if name.startswith("nbdist.") and name.split(".")[1] not in {layer, *MAY_IMPORT[layer]}
    ]
    assert wrong == []


def test_there_is_no_circle_of_imports():
    trees = {".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts): tree for file, _, tree in modules()}
    graph = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imports(ast.walk(tree))}
        for module, tree in trees.items()
        if not module.endswith("__init__")
    }
    graphlib.TopologicalSorter(graph).prepare()


def test_only_what_runs_on_the_hosts_imports_torch_on_loading():
    layers = {layer for _, layer, tree in modules() for name in imports(tree.body) if name.split(".")[0] == "torch"}
    assert layers == {"_torch", "_guard", "_training", "_rank", "_host", "exercises"}


def test_the_diagnosis_has_no_clock_and_no_io():
    used = {
        name.split(".")[0] for _, layer, tree in modules() if layer == "_diagnosis" for name in imports(ast.walk(tree))
    }
    pure = {"__future__", "collections", "dataclasses", "itertools", "nbdist", "re", "typing"}
    assert used <= pure | {"bisect", "copy", "math", "operator", "statistics"}


def test_the_coordinator_has_a_clock_and_io_only_in_its_server():
    files = (tree for file, layer, tree in modules() if layer == "_coordinator" and file.stem != "server")
    used = {name for tree in files for name in imports(ast.walk(tree))}
    pure = {"__future__", "collections", "contextlib", "dataclasses", "enum", "heapq", "itertools", "math", "nbdist"}
    assert {name.split(".")[0] for name in used} <= pure | {
        "copy",
        "pickle",
        "re",
        "shlex",
        "traceback",
        "types",
        "typing",
    }
    launching = {name.split(".")[2] for name in used if name.startswith(("nbdist._launch", "nbdist._transport"))}
    assert launching <= {"hostlist", "options", "placement", "routes", "versions"}
