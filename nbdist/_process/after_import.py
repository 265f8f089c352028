"""Calls a function at the moment when a module's import has finished, whoever imports it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def register(name: str, function: Callable[[], None]) -> Callable[[], None]:
    """Call the function once the module is there, and return a function that cancels this.

    The call is made on the importing thread, before the import statement returns.
    """
    finder = _Finder(name, function)
    if name in sys.modules:
        function()
    else:
        sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder:
    """Lets the other finders find the module, so that their own hooks still run."""

    def __init__(self, name: str, function: Callable[[], None]) -> None:
        self._name = name
        self._function = function

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._follow(spec)
                return spec
        return None

    def remove(self) -> None:
        # A new list, since another thread's import may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def _follow(self, spec: ModuleSpec) -> None:
        """Libraries also ask for a spec just to see whether the module is installed, so wait for its execution."""
        loader: Any = spec.loader
        if loader is None:
            return
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name and self in sys.meta_path:
                self.remove()
                self._function()

        loader.exec_module = exec_module
