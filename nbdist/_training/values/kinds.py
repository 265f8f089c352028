"""Tells what kind of object something is, from its class alone, so that none of the user's code runs."""

from __future__ import annotations

import argparse
import sys
import types
from typing import Any

from nbdist._process.frames import is_user_file

_MACHINERY_TYPES = (types.TracebackType, types.FrameType, types.CodeType)
_MACHINERY_PACKAGES = {"IPython", "ipykernel", "ipyparallel", "nbdist", "logging", "matplotlib"}


def has_base(value: object, name: str) -> bool:
    """This is isinstance for a class whose package may not be imported."""
    return name in [kind.__name__ for kind in type(value).__mro__]


def is_stateful(kind: type) -> bool:
    """Whether objects of this type have a state_dict that can be loaded."""
    return any("load_state_dict" in vars(base) for base in kind.__mro__)


def is_the_users(definition: Any) -> bool:
    """Whether the user wrote this Python module or class."""
    module = definition
    if issubclass(type(definition), type):
        name = vars(definition).get("__module__")
        if name == "__main__":
            return True
        module = sys.modules.get(name) if type(name) is str else None
    if module is None:
        return False
    file = vars(module).get("__file__")
    return type(file) is str and is_user_file(file)


def is_plain_object(kind: type) -> bool:
    """Whether the user chooses the attributes of such objects: it is a namespace, or a class of theirs."""
    return kind in (types.SimpleNamespace, argparse.Namespace) or is_the_users(kind)


def is_machinery(kind: type) -> bool:
    """Whether objects of this type belong to the process, and so lead to no state of the user's."""
    package = str(kind.__module__).partition(".")[0]
    return package in _MACHINERY_PACKAGES or issubclass(kind, _MACHINERY_TYPES)
