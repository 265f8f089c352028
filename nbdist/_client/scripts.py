"""Checks a script's command line before any rank sees it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from nbdist._errors import OptionError
from nbdist._launch.options import Options
from nbdist._protocol.scripts import Script


def describe_script(
    target: str | os.PathLike[str], arguments: Sequence[object], is_module: bool, options: Options
) -> Script:
    name = os.fspath(target)
    if is_module:
        if name.endswith(".py") or not all(part.replace("-", "_").isidentifier() for part in f"_{name}".split(".")):
            raise OptionError(f"-m takes the name of a module, such as package.train, not {name!r}. Leave -m out")
    elif name.endswith(".ipynb"):
        raise OptionError(f"{name} is a notebook. Make a script of it with: nbdist export {name} -o train.py")
    elif any(host.is_local for host in options.host_list):  # other hosts may have files that this one lacks
        name = os.path.expanduser(name)
        if not os.path.exists(name):
            as_module = "" if name.endswith(".py") or os.sep in name else ". For a module, add -m"
            raise OptionError(f"there is no script {name!r} in {os.getcwd()}{as_module}")
    return Script(label=name, target=name, arguments=tuple(map(str, arguments)), is_module=is_module)
