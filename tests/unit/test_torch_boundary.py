"""Only `nbdist/_torch` patches torch or uses its private names, and its table lists what is patched."""

import ast
import re
from pathlib import Path

import pytest

import nbdist
from nbdist._torch import table, versions

PACKAGE = Path(nbdist.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z][\w.]*|(?:torch|distributed)[\w./]*[./]_[A-Za-z][\w./]*")

# Any other private name outside `_torch` counts as torch's, so that a new one must be put in one place or the other.
OF_OTHER_LIBRARIES = {
    "Python": "_getframe _current_frames _exit _replace _asdict _fields _make _abc_ _abc_impl _value2member_map_ "
    "_Unpickler. _io _queue _thread _weakrefset _inst _run_module_as_main _initializing _registry "
    "_registered_with_atexit _clear _run_exitfuncs _option_string_actions _filters _find_and_load",
    "threading": "_DummyThread _shutdown _target",
    "asyncio": "_asyncio _enter_task _leave_task _get_running_loop _set_running_loop _scheduled _callback _callbacks",
    "multiprocessing and concurrent.futures": "_config _exit_function _handle_results _error_callback _pool _worker "
    "_done_callbacks",
    "Jupyter": "_run_cell _instance _reloader _render_traceback_ _filename_map _allow_stdin _backgrounds _reply "
    "_request _jupyter_types_experimental _model_name _model_module _model_module_version",
    "NumPy": "_rand",
    "Hugging Face": "_shared_state _models _fingerprint",
    "nbdist's own": "_wait _SOCKET_IFNAME _course _object _anew _Pair",
}
ALLOWED = {name for names in OF_OTHER_LIBRARIES.values() for name in names.split()}
PATCH_OTHER_LIBRARIES = {"_rank/child_processes.py"}


def trees(in_torch):
    for file in sorted(PACKAGE.rglob("*.py")):
        name = file.relative_to(PACKAGE).as_posix()
        if name.startswith("_torch/") == in_torch:
            yield name, ast.parse(file.read_text())


def is_of_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def names_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and is_of_self(node):
            yield node.attr


def names_used_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not is_of_self(node):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names if not node.module.startswith("_"))
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def private_names_in(tree):
    used = {name for name in names_used_in(tree) if PRIVATE.fullmatch(name)}
    foreign = {name for name in used if not name.startswith("_nbdist")} - set(names_defined_in(tree))
    return sorted(foreign - ALLOWED)


def calls_of_patches(tree, *functions):
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in [f"patches.{name}" for name in functions]:
            yield node


def assigned_attributes(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("model._modules", ["_modules"]),
        ("getattr(model, '_orig_mod')", ["_orig_mod"]),
        ("vars(mesh).update(_pg_registry=1)", ["_pg_registry"]),
        ("from torch.utils import _pytree", ["torch.utils._pytree"]),
        ("import torch._dynamo", ["torch._dynamo"]),
        ("sys.modules.get('torch._dynamo')", ["torch._dynamo"]),
        ("self._own = other._own = sys._getframe()", []),
    ],
)
def test_private_names_are_noticed(source, found):
    assert private_names_in(ast.parse(source)) == found


def test_no_other_file_has_a_private_name_of_torch():
    found = {name: private_names_in(tree) for name, tree in trees(in_torch=False)}
    assert {file: names for file, names in found.items() if names} == {}


def test_no_other_file_patches_torch():
    found = []
    for name, tree in trees(in_torch=False):
        if name not in PATCH_OTHER_LIBRARIES:
            found += [f"{name}:{call.lineno}" for call in calls_of_patches(tree, "replace", "temporary", "on_rollback")]
        by_hand = [node for node in assigned_attributes(tree) if ast.unparse(node).startswith(("torch.", "dist."))]
        found += [f"{name}:{node.lineno}" for node in by_hand]
    assert found == []


def test_no_other_file_gets_torchs_native_module():
    sources = {name: ast.unparse(tree) for name, tree in trees(in_torch=False)}
    assert [name for name, text in sources.items() if re.search(r"names\.native|names import .*native", text)] == []


def test_a_private_attribute_is_assigned_only_after_a_check():
    unchecked = [
        f"{name}:{node.lineno}"
        for name, tree in trees(in_torch=True)
        for node in assigned_attributes(tree)
        if PRIVATE.fullmatch(node.attr) and not is_of_self(node) and not node.attr.startswith("_nbdist")
    ]
    assert unchecked == [], "use names.assign"


def test_the_table_has_the_features_that_the_code_has():
    everything = [tree for in_torch in (True, False) for _, tree in trees(in_torch)]
    calls = [call for tree in everything for call in calls_of_patches(tree, "feature", "temporary", "note_failure")]
    assert {ast.literal_eval(call.args[0]) for call in calls} == set(table.BY_NAME)


def test_only_a_lost_promise_gets_a_notice():
    failed = {"hooks of optimizers": "AttributeError: moved", "advice on RRefs": "AttributeError: gone"}
    (notice,) = table.describe_losses(failed)
    assert "gradients that were never reduced" in notice
    assert '"hooks of optimizers"' in notice and "AttributeError: moved" in notice


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [
        ("2.8.0", True),
        ("2.14.1+cu130", True),
        ("2.10.0a0+b558c986e8.nv25.11", True),
        ("2.7.1", False),
        ("2.15.0.dev20270101+cpu", False),
        ("3.0.0", False),
    ],
)
def test_which_versions_count_as_tested(version, is_tested):
    assert versions.is_tested(version) == is_tested
