"""Recognises code that changes its whole process. In a script, the notebook's code shares a process with rank 0."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from nbdist._tools.export.code import Statement
from nbdist._tools.export.escapes import escapes_in

_CHANGING_CALL = re.compile(
    r"(.*\.)?(chdir|putenv|unsetenv|addsitedir|load_dotenv"
    r"|environ\.(update|setdefault|pop|clear)|sys\.path\.(append|insert|extend|remove|pop|clear))"
)
_CHANGED_TARGET = re.compile(r"(.*\.)?(environ|sys\.path)\b")
_CHANGING_MAGIC = re.compile(r"%(cd|pushd|popd|dotenv|set_env)\b|%env \S+[ =]")
_SAME_ON_EVERY_RANK = ("os.path.expanduser", "os.path.join")

# For each setter: how to read the setting, how to write it, and its value in a new process.
_DTYPE = "torch.get_default_dtype, torch.set_default_dtype, torch.float32"
_TORCH_SETTINGS = {
    "set_default_dtype": _DTYPE,
    "set_default_tensor_type": _DTYPE,
    "set_default_device": "torch.get_default_device, torch.set_default_device, None",
    "set_grad_enabled": "torch.is_grad_enabled, torch.set_grad_enabled, True",
    "set_float32_matmul_precision": "torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, 'highest'",
    "use_deterministic_algorithms": (
        "torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, False"
    ),
}
_PRECISION_FLAG = re.compile(r".*backends\..*(tf32|precision).*")


def changes_environment(statement: Statement) -> bool:
    """Return whether it, or a function in it, changes the folder, the environment or the search path."""
    return (
        any(map(_CHANGING_CALL.fullmatch, statement.calls))
        or any(map(_CHANGED_TARGET.match, _targets(statement)))
        or any(_CHANGING_MAGIC.match(str(escape)) for escape in escapes_in(statement.tree))
    )


def only_changes_environment(statement: Statement) -> bool:
    """Return whether it changes the environment and computes nothing, so that every rank may run it."""
    plain = (_CHANGING_CALL.fullmatch(call) or call in _SAME_ON_EVERY_RANK for call in statement.calls)
    return changes_environment(statement) and all(plain)


def setting_swaps(statements: Iterable[Statement]) -> list[str]:
    """Lines that switch between the rank's and the notebook's values of the settings that the statements change."""
    setters = {call.rpartition(".")[2] for statement in statements for call in statement.calls}
    return sorted({f"swap_setting({_TORCH_SETTINGS[name]})" for name in setters & _TORCH_SETTINGS.keys()})


def precision_flag(statement: Statement) -> str | None:
    """Return a precision flag that it sets. These cannot be swapped: torch refuses to read some once others are set."""
    return next(filter(_PRECISION_FLAG.fullmatch, _targets(statement)), None)


def _targets(statement: Statement) -> list[str]:
    nodes = (node for node in ast.walk(statement.tree) if isinstance(node, (ast.Attribute, ast.Subscript)))
    return [ast.unparse(node) for node in nodes if not isinstance(node.ctx, ast.Load)]
