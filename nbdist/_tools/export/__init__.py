"""Turns a notebook's distributed cells into a script for torchrun.

`sources` reads the cells, `steps` says where each ran, `dependencies` picks the local code that the pushes need,
and `script` writes it all out.

docs/export.md has the usual refusals. These rarer ones also keep the script from meaning something else:

- `%cd` or `%env` with an expansion, whose value only a kernel knows.
- Using a pushed function or class after the notebook has redefined it, without pushing it again.
- A push of a computed value, if it is unknown whether a changed global variable would travel with it.
- In a saved notebook, `%dist_interrupt` of a background cell, and a push in the middle of a `raises-exception` cell.
- In a local cell that is carried: setting a TF32 flag, or an environment variable that torchrun or `--env` sets.
"""

from __future__ import annotations

from pathlib import Path

from nbdist._errors import OptionError
from nbdist._protocol.ranks import parse_numbers
from nbdist._tools.export.script import Script, write_script
from nbdist._tools.export.sources import Source, read_history, read_notebook
from nbdist._tools.export.steps import read_steps

__all__ = ["deliver", "read_history", "read_notebook", "translate"]


def translate(source: Source, skip: str | None = None) -> Script:
    try:
        skipped = [] if skip is None else parse_numbers(skip)
    except ValueError as error:
        raise OptionError(f"--skip: {error}") from None
    source = source.without(skipped)
    return write_script(source, *read_steps(source))


def deliver(script: Script, output: Path | None, force: bool) -> None:
    if output is None:
        print(script.text(), end="")
        return
    if output.suffix.lower() == ".ipynb":
        raise OptionError(f"{output} is a notebook's name: give the script another, such as -o train.py")
    data = script.text(output.name).encode()
    try:
        if not force and output.is_file() and output.read_bytes() != data:
            raise OptionError(f"{output} exists, and differs: choose another name, or replace it with --force")
        output.write_bytes(data)
    except OSError as error:
        raise OptionError(f"cannot write {output}: {error.strerror}") from None
    print(f"Wrote {output}. Run it with:\n\n    {script.command(str(output))}")
    print("".join(f"\n{note}" for note in script.notes))
