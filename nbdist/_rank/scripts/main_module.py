"""Makes the rank's namespace a script's `__main__`, and runs the script in it."""

from __future__ import annotations

import builtins
import contextlib
import importlib.machinery
import io
import os
import pkgutil
import runpy
import socket
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nbdist._protocol.scripts import Script

_MAIN_NAMES = ("__main__", "__mp_main__")  # a spawned child pickles the script's classes under the second
_OF_A_MODULE = ("__doc__", "__package__", "__loader__", "__spec__")
_OF_A_FILE = ("__file__", "__cached__")


@contextlib.contextmanager
def emptied(namespace: dict[str, Any]) -> Iterator[None]:
    """Empty the namespace for a script. The variables that it does not replace come back afterwards.

    It runs in the very same dictionary, so that its functions and later cells share their globals.
    """
    earlier = dict(namespace)
    shells_main = sys.modules["__main__"]
    sys.modules.update(dict.fromkeys(_MAIN_NAMES, _module_over(namespace)))
    namespace.clear()
    namespace.update(dict.fromkeys(_OF_A_MODULE), __name__="__main__", __builtins__=builtins)
    try:
        yield
    finally:
        sys.modules.update(dict.fromkeys(_MAIN_NAMES, shells_main))
        for name in (*_OF_A_MODULE, *_OF_A_FILE):  # or a later cell's spawned children would import the script
            namespace.pop(name, None)
        namespace.update({name: value for name, value in earlier.items() if name not in namespace})


def _module_over(namespace: dict[str, Any]) -> ModuleType:
    """Return a module whose attributes are the namespace's items.

    A real module cannot be given its dictionary. IPython's stand-in hides `__spec__`, which spawned children need.
    """

    class Main(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name == "__dict__":
                return namespace
            return namespace[name] if name in namespace else super().__getattribute__(name)

        def __setattr__(self, name: str, value: object) -> None:
            namespace[name] = value

        def __delattr__(self, name: str) -> None:
            if name not in namespace:
                raise AttributeError(name)
            del namespace[name]

    return Main("__main__")


def first_on_path(script: Script) -> str:
    """Return what Python puts at `sys.path[0]`."""
    if script.is_module:
        return os.getcwd()
    if _is_archive(script.target):
        return os.path.abspath(script.target)
    return os.path.dirname(os.path.realpath(script.target))


def execute(script: Script, namespace: dict[str, Any]) -> None:
    if script.is_module or _is_archive(script.target):
        # The interpreter calls this for -m. The public `run_module` would use a namespace of its own.
        name = script.target if script.is_module else "__main__"
        vars(runpy)["_run_module_as_main"](name, alter_argv=script.is_module)
        return
    path = os.path.join(os.getcwd(), script.target)
    try:
        with io.open_code(path) as file:
            source = file.read()
    except OSError as error:
        problem = f"cannot open {path} on {socket.gethostname()} ({error.strerror}). Every host needs the script"
        raise type(error)(problem) from None
    namespace.update(__file__=path, __cached__=None, __loader__=importlib.machinery.SourceFileLoader("__main__", path))
    exec(compile(source, path, "exec", dont_inherit=True), namespace)


def _is_archive(path: str) -> bool:
    """Whether this is a folder or a zip file, of which Python runs `__main__.py`."""
    return os.path.exists(path) and pkgutil.get_importer(os.path.abspath(path)) is not None
