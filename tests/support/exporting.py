"""Notebook files to export."""

import nbformat
from nbformat import v4

from nbdist._cli import main

START = "%load_ext nbdist\n%dist_init -n 2"


def notebook_of(cells):
    made = [cell if isinstance(cell, dict) else v4.new_code_cell(cell) for cell in cells]
    return v4.new_notebook(cells=made)


def exporter(folder, capsys):
    """Return a function that takes cells, or the bytes of a file, and returns the script or, if `fails`, the error."""

    def export(cells, *options, fails=False):
        path = folder / "lesson.ipynb"
        path.write_bytes(cells if isinstance(cells, bytes) else nbformat.writes(notebook_of(cells)).encode())
        status = main(["export", str(path), *map(str, options)])
        printed = capsys.readouterr()
        assert status == (2 if fails else 0), printed.out + printed.err
        return printed.err if fails else printed.out

    return export
