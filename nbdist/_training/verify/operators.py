"""Runs the operators of a step that is being verified, and notes what they read and in which precision."""

from __future__ import annotations

from typing import Any

import torch

from nbdist._torch import autograd, dispatch_modes, world_of_one
from nbdist._torch.tensors import local_tensor
from nbdist._training.looks.operators import storage_of, tensors_in
from nbdist._training.verify import randomness
from nbdist._training.verify.rounding import LONG_SUMS, PRODUCTS, Perturbation, epsilon_of, make_precise

_SCALING = frozenset({"div", "div_", "mul", "mul_", "floor_divide"})


class Communicates(BaseException):
    """The reference has begun a collective, and is not running in a world of one. No `except Exception` hides it."""


class Operators:
    def __init__(
        self, is_reference: bool = False, is_alone: bool = False, perturbation: Perturbation | None = None
    ) -> None:
        """With `is_alone`, each collective is that of a group of one."""
        self.randomness = randomness.Randomness()
        self.precisions: set[torch.dtype] = set()
        """The dtypes in which the step multiplies matrices or communicates."""
        self.scalars: set[float] = set()
        """The numbers by which the reference has multiplied or divided a tensor."""
        self.scalars_after_sums: set[float] = set()
        """Those of them by which it has scaled the result of a collective."""
        self.communicates = False
        self.gathers = False
        """The reference has stood in for an all_gather."""
        self._is_reference = is_reference
        self._is_alone = is_alone
        self._perturbation = perturbation
        self._communicated: set[int | None] = set()
        self._kept_alive: list[torch.Tensor] = []
        """Or other tensors would get the ids of their storages."""
        self._read: set[int | None] = set()
        self._written: set[int | None] = set()

    @property
    def epsilon(self) -> float:
        return max(map(epsilon_of, self.precisions), default=0.0)

    def has_read(self, tensor: torch.Tensor) -> bool:
        return storage_of(local_tensor(tensor)) in self._read

    def has_written(self, tensor: torch.Tensor) -> bool:
        return storage_of(local_tensor(tensor)) in self._written

    def run(self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        inputs = tensors_in((*arguments, *named.values()))
        self._read.update(map(storage_of, inputs))
        if dispatch_modes.is_collective(operator):
            return self._communicate(operator, arguments, named, inputs)
        for position, _ in dispatch_modes.written_arguments(operator):
            self._written.update(map(storage_of, tensors_in(arguments[position : position + 1])))
        if randomness.is_random(operator):
            return self.randomness.run(operator, arguments, named)

        result = operator(*arguments, **named)
        name = dispatch_modes.name_of(operator)
        if name in PRODUCTS:
            self._note_product(inputs, result)
        elif self._perturbation and name in LONG_SUMS:
            make_precise(operator, arguments, named, result)
        elif self._is_reference and name.removeprefix(dispatch_modes.FOR_EACH) in _SCALING:
            scalars = [each for each in arguments if type(each) in (int, float)]
            self.scalars.update(scalars)
            if storage_of(inputs[0]) in self._communicated:
                self.scalars_after_sums.update(scalars)
        return result

    def _communicate(
        self, operator: Any, arguments: tuple[Any, ...], named: dict[str, Any], inputs: list[torch.Tensor]
    ) -> Any:
        self.communicates = True
        if self._is_alone:
            self._communicated.update(map(storage_of, inputs))
            self._kept_alive += inputs
            self.gathers |= "allgather" in dispatch_modes.name_of(operator)
            return world_of_one.run_collective(operator, arguments, named)
        if self._is_reference:
            raise Communicates
        self.precisions.update(each.dtype for each in inputs if each.is_floating_point())
        return operator(*arguments, **named)

    def _note_product(self, inputs: list[torch.Tensor], result: Any) -> None:
        # Products of constants, such as the angles of a rotary embedding, are the same on the ranks as in one process.
        if not (autograd.in_backward() or any(each.requires_grad for each in inputs)):
            return
        for product in tensors_in(result):
            self.precisions.add(product.dtype)
            if self._perturbation and product.layout is torch.strided:
                self._perturbation.apply(product)
