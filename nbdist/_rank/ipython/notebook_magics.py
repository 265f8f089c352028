"""What the notebook's magics say inside a distributed cell, where IPython would only say "not found"."""

from __future__ import annotations

from typing import Any, NoReturn

from IPython.core.error import UsageError

_LINE_MAGICS = """
    dist_attach dist_debug dist_detach dist_diff dist_doctor dist_export dist_init dist_interrupt dist_log dist_mode
    dist_pause dist_peek dist_profile dist_pull dist_push dist_recover dist_reset dist_restart dist_restore dist_resume
    dist_run dist_save dist_show dist_shutdown dist_stacks dist_status dist_sync_ide dist_timeline dist_verify dist_wait
    sync timeline_clear timeline_debug timeline_save
"""
_CELL_MAGICS = "dist_verify distributed local rank"

_LINE_HINT = "%{} works in the notebook, and this cell runs on the ranks. Put it in a cell without %%distributed"
_CELL_HINT = "%%{} must be the first line of a cell, and this cell runs on the ranks already. Begin a new cell with it"


def install(shell: Any) -> None:
    for name in _LINE_MAGICS.split():
        shell.register_magic_function(_refusing(_LINE_HINT.format(name)), "line", name)
    for name in _CELL_MAGICS.split():
        refuse = _refusing(_CELL_HINT.format(name))
        shell.register_magic_function(refuse, "cell", name)
        shell.register_magic_function(refuse, "line", f"%{name}")  # as IPython reads it below the first line


def _refusing(hint: str) -> Any:
    def refuse(line: str, cell: str = "") -> NoReturn:
        raise UsageError(hint)

    return refuse
