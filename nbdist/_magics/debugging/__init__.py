"""Extends the kernel's graphical debugger, which JupyterLab's bug icon turns on, to the ranks."""

from nbdist._magics.debugging.bridge import cell_setup, install

__all__ = ["cell_setup", "install"]
