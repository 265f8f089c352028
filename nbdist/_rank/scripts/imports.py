"""Gives a script the modules that a new process would import, although the rank has imported many already."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import linecache
import os
import pkgutil
import sys
from collections.abc import Collection, Iterator
from types import ModuleType

from nbdist._process import except_blocks, frames
from nbdist._torch import call_sites

_NEVER_REPLACED = {"__main__", "nbdist", "torch", *sys.builtin_module_names}


class Imports:
    def __init__(self) -> None:
        self._stamps: dict[str, tuple[str, object]] = {}
        """The user's modules that earlier scripts have imported, each with its file and that file's state."""
        self._must_run_again = False
        self._folder = ""
        self._shadowed: dict[str, ModuleType] = {}
        """The rank's modules that have the name of one in the running script's folder."""

    def import_anew_next_time(self) -> None:
        """Call this when a setting has been put back, since one of the user's modules may have made it on import."""
        self._must_run_again = True

    @contextlib.contextmanager
    def from_folder(self, folder: str) -> Iterator[None]:
        """Within the block, imports look in the script's folder first."""
        self._forget_if_stale()
        importlib.invalidate_caches()
        linecache.checkcache()
        except_blocks.forget_sources()
        self._folder = folder
        self._shadowed = _take_shadowed(folder)
        before = set(sys.modules)
        working_folder = [""] if "" in sys.path else []
        sys.path[:] = [folder, *filter(None, sys.path)]
        try:
            yield
        finally:
            for name in sys.modules.keys() - before:
                file = _file_of(sys.modules[name])
                if file.endswith(".py") and frames.is_user_file(file):
                    self._stamps[name] = file, _stamp(file)
            sys.modules.update(self._shadowed)
            # The folder stays, though last, since the script's functions may import from it later.
            others = [entry for entry in sys.path if entry != folder]
            sys.path[:] = dict.fromkeys([*working_folder, *others, folder])

    @contextlib.contextmanager
    def as_the_rank(self) -> Iterator[None]:
        """Within the block, and while a script runs, the rank's modules win over those of the script's folder."""
        path = list(sys.path)
        scripts_own = {name: sys.modules[name] for name in self._shadowed.keys() & sys.modules.keys()}
        sys.modules.update(self._shadowed)
        sys.path[:] = [*(entry for entry in path if entry != self._folder), self._folder]
        before = set(sys.modules) - self._shadowed.keys()
        try:
            yield
        finally:
            sys.path[:] = path
            self._shadowed |= _take_shadowed(self._folder, spared=before)
            sys.modules.update(scripts_own)

    def _forget_if_stale(self) -> None:
        """Forget all of the user's modules, since an unchanged one may hold names from an edited one."""
        if self._must_run_again or any(_stamp(file) != stamp for file, stamp in self._stamps.values()):
            for name in self._stamps:
                _forget(name)
            self._stamps.clear()
        self._must_run_again = False


def _forget(name: str) -> None:
    """Take a module out of its package too. A folder without `__init__.py` stays imported, and would hand it out."""
    module = sys.modules.pop(name, None)
    package, _, child = name.rpartition(".")
    members = getattr(sys.modules.get(package), "__dict__", {})
    if module is not None and members.get(child) is module:
        del members[child]


def is_library(package: str) -> bool:
    """Whether the package has been imported, and is not the user's."""
    module = sys.modules.get(package)
    if module is None or package == "__main__":
        return False
    if file := _file_of(module):
        return not frames.is_user_file(file)
    return _has_library_parts(package)


def _has_library_parts(package: str) -> bool:
    """Judge a namespace package by its modules, since it has no file of its own."""
    files = (_file_of(module) for name, module in list(sys.modules.items()) if name.startswith(f"{package}."))
    return any(file and not frames.is_user_file(file) for file in files)


def count_as_the_users(module: str) -> None:
    """Count the package that -m runs as the user's even if it is installed, so that reports point at its lines."""
    package = module.partition(".")[0]
    if package in _NEVER_REPLACED:
        return
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # running it will say what is wrong
        return
    if spec is None:
        return
    prefixes = [folder + os.sep for folder in spec.submodule_search_locations or ()]
    if not prefixes and spec.origin:
        prefixes = [spec.origin]
    frames.count_as_the_users(prefixes)
    call_sites.forget_roles()


def _take_shadowed(folder: str, spared: Collection[str] = ()) -> dict[str, ModuleType]:
    """Take the modules out of `sys.modules` that have a namesake in the folder, and return them.

    A `comm.py` or a `profile.py` beside the script must win over the one that the rank's IPython uses.
    """
    own = {found.name for found in pkgutil.iter_modules([folder])} - _NEVER_REPLACED - set(spared)
    imported = own & sys.modules.keys()
    packages = {name for name in imported if not _file_of(sys.modules[name]).startswith(folder + os.sep)}
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _file_of(module: object) -> str:
    """Return the module's file, or "". This avoids getattr, which would make a lazy module load."""
    try:
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    except AttributeError:
        return ""


def _stamp(file: str) -> object:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size
