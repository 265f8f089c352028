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
        self._forget_if_stale()
        importlib.invalidate_caches()
        linecache.checkcache()
        except_blocks.forget_sources()
        self._folder = folder
        self._shadowed = _take_shadowed(folder)
        before, had_working_folder = set(sys.modules), "" in sys.path
        sys.path[:] = [folder, *filter(None, sys.path)]
        try:
            yield
        finally:
            for name in sys.modules.keys() - before:
                if (file := _file_of(sys.modules[name])).endswith(".py") and frames.is_user_file(file):
                    self._stamps[name] = file, _stamp(file)
            sys.modules.update(self._shadowed)
            # The folder stays, though last, since the script's functions may import from it later.
            sys.path[:] = dict.fromkeys([*[""] * had_working_folder, *(e for e in sys.path if e != folder), folder])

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
                sys.modules.pop(name, None)
            self._stamps.clear()
        self._must_run_again = False


def is_library(package: str) -> bool:
    """Whether the package has been imported, and is not the user's."""
    module = sys.modules.get(package)
    if module is None or package == "__main__":
        return False
    return not frames.is_user_file(file) if (file := _file_of(module)) else _has_library_parts(package)


def _has_library_parts(package: str) -> bool:
    """A namespace package has no file of its own."""
    files = (_file_of(module) for name, module in list(sys.modules.items()) if name.startswith(f"{package}."))
    return any(file and not frames.is_user_file(file) for file in files)


def count_as_the_users(module: str) -> None:
    """Reports point at the user's lines, and the package that -m runs is the user's even if it is installed."""
    package = module.partition(".")[0]
    with contextlib.suppress(ImportError, ValueError):  # running it will say what is wrong
        if package not in _NEVER_REPLACED and (spec := importlib.util.find_spec(package)):
            folders = [folder + os.sep for folder in spec.submodule_search_locations or ()]
            frames.count_as_the_users(folders or filter(None, [spec.origin]))
            call_sites.forget_roles()


def _take_shadowed(folder: str, spared: Collection[str] = ()) -> dict[str, ModuleType]:
    """A `comm.py` or a `profile.py` beside the script must win over the one that the rank's IPython uses."""
    own = {found.name for found in pkgutil.iter_modules([folder])} - _NEVER_REPLACED - set(spared)
    taken = {name for name in own & sys.modules.keys() if not _file_of(sys.modules[name]).startswith(folder + os.sep)}
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in taken}


def _file_of(module: object) -> str:
    """This avoids getattr, which would make a lazy module load."""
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
