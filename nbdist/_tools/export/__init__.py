"""Turns a notebook's distributed cells into a script for torchrun.

`sources` reads the cells, `steps` says where each ran, `dependencies` picks the local code that the pushes need,
and `script` writes it all out.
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
