"""Finds the numbers that depend on how many ranks there are, and that a step has stored in its variables.

One process needs other values for them. `dist.get_world_size()` needs no search, since it then returns 1.
"""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from nbdist._process.frames import is_user_file
from nbdist._torch import fsdp2
from nbdist._torch.modules import own_parameters
from nbdist._torch.tensors import is_dtensor
from nbdist._training.looks.holders import Holder, Items
from nbdist._training.values import kinds
from nbdist._training.verify.keeping import KeptState
from nbdist._training.verify.models import Model, join_names

_COUNT_OF_RANKS = re.compile(
    r"(\w*_)?(world_size|num_processes|(n|n_|num_)(ranks|replicas|procs|gpus)|(d|t|dd|fsd)p_(size|degree))",
    re.IGNORECASE,
)
_ASKS_FOR_A_SIZE = re.compile(r"(int\()?[\w.]*(get_world_size\(.*|(mesh|group).*\.size\(.*|environ.*WORLD_SIZE.*)")
_SIZE_OF_A_BATCH = re.compile(r"B|(?i:(local_|per_\w+_|train_)?(batch_?size|bs|bsz))")
_DIVIDES_AN_ATTRIBUTE = re.compile(r"\.(\w+)\s*(?://=|=.*\.\1\s*//)")
_COUNT_OF_HEADS = re.compile(r"(\w*_|n)?heads?")
_SIZE_OF_A_HEAD = re.compile(r"(\w*_)?(head_(dim|size)|d_head|d_k)")


class Setting(NamedTuple):
    holder: Holder
    name: str
    value: int


def counts_of_ranks(kept: KeptState, world_size: int, by_source: bool) -> list[Setting]:
    """Return the variables and attributes whose names say that they count ranks, each with the value 1.

    With `by_source`, also those that the user's code assigns such a count to, as in `n = dist.get_world_size()`.
    """
    assigned = set(_names_given_a_size(kept)) if by_source else set()
    counts = [count for count in range(2, world_size + 1) if world_size % count == 0]
    settings = []
    for holder, name, value in kept.variables():
        if type(name) is not str or type(value) not in (int, float):
            continue
        is_a_count = value in counts and (_COUNT_OF_RANKS.fullmatch(name) or name in assigned)
        is_its_inverse = name in assigned and any(value == 1 / count for count in counts)
        if is_a_count or is_its_inverse:
            settings.append(Setting(holder, name, 1))
    return settings


def sizes_of_the_batch(kept: KeptState, own: int, whole: int) -> list[Setting]:
    """Return the variables and attributes that hold the size of a rank's batch, with that of the whole batch."""
    named = [(holder, name) for holder, name, value in kept.variables() if type(value) is int and value == own != whole]
    return [Setting(holder, name, whole) for holder, name in named if _SIZE_OF_A_BATCH.fullmatch(str(name))]


def divided_attributes(kept: KeptState, models: Sequence[Model]) -> list[Setting]:
    """Return the attributes that were divided to suit tensor parallelism, such as `n_heads`, with their whole values.

    The size of a head shows whether their number was divided. Without that, only the user's code can show it.
    """
    settings = []
    divided: set[str] | None = None
    for _, module, width, ranks in _split_modules(models):
        count = len(ranks)
        numbers = {name: value for name, value in vars(module).items() if type(value) is int}
        head = next((value for name, value in numbers.items() if _SIZE_OF_A_HEAD.fullmatch(name)), None)
        if divided is None:
            divided = {name for line in _users_lines(kept) for name in _DIVIDES_AN_ATTRIBUTE.findall(line)}
        for name, value in numbers.items():
            if head and _COUNT_OF_HEADS.fullmatch(name):
                was_divided = value * head * count in width and (value * head not in width or name in divided)
            else:
                was_divided = name in divided and value not in width
            if was_divided:
                settings.append(Setting(Items(vars(module)), name, value * count))
    return settings


def counts_of_heads(models: Sequence[Model]) -> list[str]:
    """Name the attributes that count the heads of modules under tensor parallelism."""
    return [
        join_names(name, attribute)
        for name, module, _, _ in _split_modules(models)
        for attribute, value in vars(module).items()
        if type(value) is int and _COUNT_OF_HEADS.fullmatch(attribute)
    ]


def tensor_parallel_ranks(models: Sequence[Model]) -> list[int]:
    """Return the first group of ranks over which DTensor has split some layers, or nothing."""
    return next((ranks for _, _, _, ranks in _split_modules(models)), [])


def _split_modules(models: Sequence[Model]) -> Iterator[tuple[str, Any, set[int], list[int]]]:
    """Yield each module whose children are split by tensor parallelism: its name, their sizes, and over which ranks."""
    for model in models:
        data_parallel = fsdp2.data_parallel_mesh(model.modules[0]) if model.modules else None
        for module in model.modules:
            weights: list[Any] = [own_parameters(child).get("weight") for child in module.children()]
            split = [weight for weight in weights if is_dtensor(weight) and _is_tensor_parallel(weight, data_parallel)]
            if split:
                widths = {length for weight in split for length in weight.shape}
                grid = split[0].device_mesh.mesh
                yield model.names.get(id(module), ""), module, widths, grid.reshape(-1, grid.shape[-1])[0].tolist()


def _is_tensor_parallel(weight: Any, data_parallel: Any) -> bool:
    """FSDP's dimensions of a mesh come first, and tensor parallelism's last."""
    has_another_dimension = data_parallel is None or weight.device_mesh.ndim > data_parallel.ndim
    return has_another_dimension and not weight.placements[-1].is_replicate()


def _names_given_a_size(kept: KeptState) -> Iterator[str]:
    for line in _users_lines(kept):
        if "=" not in line or not re.search("size|num_processes", line, re.IGNORECASE):
            continue
        with contextlib.suppress(SyntaxError, ValueError):  # the line is a part of a statement
            for node in ast.walk(ast.parse(line.strip())):
                if isinstance(node, ast.Assign):
                    yield from _targets_of_sizes(node.targets[0], node.value)
                elif isinstance(node, ast.keyword) and node.arg and _is_a_size(node.value):
                    yield node.arg
                elif isinstance(node, ast.Dict):
                    items = zip(node.keys, node.values, strict=True)
                    yield from (
                        str(key.value) for key, value in items if isinstance(key, ast.Constant) and _is_a_size(value)
                    )


def _targets_of_sizes(target: ast.expr, value: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        for each_target, each_value in zip(target.elts, value.elts, strict=False):
            yield from _targets_of_sizes(each_target, each_value)
    elif _is_a_size(value):
        yield ast.unparse(target).rpartition(".")[2]


def _is_a_size(value: ast.expr) -> bool:
    """Whether the expression is a number of ranks, or one over that."""
    match value:
        case ast.BinOp(ast.Constant(1), ast.Div(), divisor):
            return _is_a_size(divisor)
        case ast.Name(name) | ast.Attribute(_, name):
            return bool(_COUNT_OF_RANKS.fullmatch(name))
    return isinstance(value, ast.Call) and bool(_ASKS_FOR_A_SIZE.fullmatch(ast.unparse(value)))


def _users_lines(kept: KeptState) -> list[str]:
    """Return the lines of the cells, and of the user's files that define a class or a function of the step."""
    files = {file for file in list(linecache.cache) if file.startswith("<") and is_user_file(file)}
    for kind in kept.objects.of_type(type):
        if kinds.is_the_users(kind):
            files.add(getattr(sys.modules.get(kind.__module__), "__file__", ""))
    files.update(variables.get("__file__", "") for variables, _ in kept.objects.globals.values())
    return [line for file in files if file for line in linecache.getlines(file)]
