"""Whether the user's code is ready to catch an error of torch.distributed, and go on."""

from __future__ import annotations

import ast
import functools
import linecache
import re
import traceback
from types import FrameType

from nbdist._process.frames import is_user_file

_CATCHES_IT = re.compile(r"\b(BaseException|Exception|RuntimeError|Dist\w*Error)\b")


def would_catch(frame: FrameType) -> bool:
    """Whether some frame of the user's, from this one outwards, is inside a `try` that catches such an error."""
    for caller, line in traceback.walk_stack(frame):
        file = caller.f_code.co_filename
        if is_user_file(file) and any(line in block for block in _guarded_blocks(file)):
            return True
    return False


def forget_sources() -> None:
    _guarded_blocks.cache_clear()


@functools.lru_cache(maxsize=256)
def _guarded_blocks(file: str) -> list[range]:
    """Return the lines of each `try` block that has a handler which goes on after such an error."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # a cell with magics, or a file that has changed
        return []
    blocks = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(map(_goes_on, node.handlers)):
            blocks.append(range(node.lineno, node.handlers[0].lineno))
    return blocks


def _goes_on(handler: ast.ExceptHandler) -> bool:
    catches = handler.type is None or _CATCHES_IT.search(ast.unparse(handler.type))
    return bool(catches) and not isinstance(handler.body[-1], ast.Raise)
