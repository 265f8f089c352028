"""Adds an error of the size of a rounding to each matrix product, to see how far such errors move a step's results.

Products are where a parallel step sums in another order. TTrace (arXiv 2506.09280) perturbs only the model's input,
which misses what the backward pass adds, and the gradients that are nothing but rounding.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from nbdist._torch import dispatch_modes
from nbdist._torch.tensors import map_tensors
from nbdist._training.looks.operators import tensors_in

PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution", "convolution_backward"})

LONG_SUMS = frozenset(
    {
        *("sum", "mean", "embedding_dense_backward", "index_add", "scatter_add", "nll_loss_forward"),
        *("native_layer_norm_backward", "native_group_norm_backward", "native_batch_norm_backward"),
        *("linalg_vector_norm", "norm", f"{dispatch_modes.FOR_EACH}norm"),
    }
)
"""Some kernels for these add up in the dtype of their input, and so lose small terms. That error is no noise."""

_ROUNDINGS_OF_A_LONG_SUM = 2.0
_ROUNDINGS_OF_A_HALF = 0.5  # half precision sums in float32, and rounds once at the end
_STRONGER = 8.0
_HALF = torch.finfo(torch.float16).eps


class Perturbation(NamedTuple):
    least_epsilon: float
    """The errors are at least those of this precision, for a reference that is finer than the parallel step."""
    sign: float = 1.0
    is_strong: bool = False
    """A rounding can tip a ReLU or a router over, which moves gradients far more than the rounding itself.

    Two strong perturbations of opposite signs tip over whatever is that near to its edge.
    """

    def apply(self, product: torch.Tensor) -> None:
        if not product.is_floating_point() or product.dim() == 0 or product.numel() == 0:
            return
        epsilon = max(torch.finfo(product.dtype).eps, self.least_epsilon)
        if epsilon >= _HALF:
            size = epsilon * _ROUNDINGS_OF_A_HALF
        else:
            size = epsilon * _ROUNDINGS_OF_A_LONG_SUM * (_STRONGER if self.is_strong else 1.0)

        # An error of summation goes by the size of the terms, for which the row's other values stand.
        rows = torch.linalg.vector_norm(product, dim=-1, keepdim=True, dtype=_wide(product))
        rows = rows.nan_to_num(0.0, 0.0) / math.sqrt(product.shape[-1])
        columns = product.unsqueeze(0).sum(tuple(range(product.dim())), dtype=_wide(product))
        product.addcmul_(rows * _signs(rows), _signs(columns), value=self.sign * size)


def make_precise(operator: Any, arguments: tuple[Any, ...], named: dict[str, Any], result: Any) -> None:
    """Overwrite the result of one of the `LONG_SUMS` with what a wider dtype gives.

    In float32 only norms need that. On a CPU, that of ten million elements is off by 0.1%.
    """
    dtypes = {each.dtype for each in tensors_in(arguments) if each.is_floating_point()}
    is_half = any(epsilon_of(dtype) >= _HALF for dtype in dtypes)
    is_norm = dispatch_modes.name_of(operator).endswith("norm") and dtypes == {torch.float32}
    if not (is_half or is_norm) or named.get("dtype") or "out" in named:
        return
    wider = torch.float64 if is_norm else torch.float32
    if isinstance(arguments[0], list):  # a tensor at a time, to spare the memory
        precise = [operator([each.to(wider)], *arguments[1:], **named) for each in arguments[0]]
    else:
        precise = operator(
            *map_tensors(lambda each: each.to(wider) if each.is_floating_point() else each, arguments), **named
        )
    for tensor, values in zip(tensors_in(result), tensors_in(precise), strict=True):
        tensor.copy_(values)


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _signs(values: torch.Tensor) -> torch.Tensor:
    """Return signs that look random. They come from the values, so a checkpoint's second pass gets the same ones."""
    digits = (values.abs() / values.abs().mean() * 977.0).frac()
    return torch.where(digits < 0.5, -1.0, 1.0)
