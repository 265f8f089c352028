"""Runs a step as one process: with whole weights, without wrappers, and in groups of one."""

from __future__ import annotations

import collections
import contextlib
import os
import traceback
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from nbdist._errors import OptionError
from nbdist._guard.guard import Guard
from nbdist._process.frames import frames_of
from nbdist._torch import autograd, unwrapping, world_of_one
from nbdist._torch.modules import own_buffers
from nbdist._torch.tensors import is_dtensor, local_tensor
from nbdist._training.verify import memory, sizes
from nbdist._training.verify.activations import NOTHING
from nbdist._training.verify.models import Parameter
from nbdist._training.verify.operators import Communicates, Operators
from nbdist._training.verify.rounding import Perturbation
from nbdist._training.verify.running import Run, Runner

_COMMUNICATES = "it communicates in a way that nbdist cannot stand in for"


class Reference:
    def __init__(self, runner: Runner, guard: Guard, is_derived: bool) -> None:
        """`is_derived` says that the runner has the parallel step itself, and not one that the user has given."""
        self.runner = runner
        self.whole_weights: dict[object, torch.Tensor] = {}
        """For each sharded parameter, by its key. The caller fills this in, and `batch`."""
        self.batch: dict[int, Any] = {}
        """What takes the place of the value with each id."""
        self.sizes_of_the_batch: list[sizes.Setting] = []
        self.is_alone = is_derived
        """Every group has a size of 1. A reference that the user has given runs as it is, unless it communicates."""
        self.settings: list[sizes.Setting] = []
        self._guard = guard
        self._is_derived = is_derived
        self._finds_sizes_by_source = False
        self._has_dtensor_methods = False

    def first_run(self) -> Run:
        """Run the step, and again with more help for as long as a run shows that it needs some."""
        while True:
            if self.is_alone:
                self.settings = self._find_settings()
            try:
                run = self._run(None, NOTHING)
            except Communicates:
                self.is_alone = True
                continue
            except Exception as error:
                lacks_a_method = isinstance(error, AttributeError) and error.name in world_of_one.DTENSOR_METHODS
                if lacks_a_method and not self._has_dtensor_methods:
                    self._has_dtensor_methods = True
                elif not self._finds_more_sizes():
                    raise self._refusal(error) from None
                continue
            called = (module for module in self._modules() if id(module) in run.recorder.called)
            if not self.is_alone and any(map(unwrapping.is_parallelised, called)):
                self.is_alone = True
            elif not (self.size_among(run.operators.scalars) and self._finds_more_sizes()):
                return run

    def run(self, perturbation: Perturbation | None = None, depth: int = NOTHING) -> Run:
        try:
            return self._run(perturbation, depth)
        except Exception as error:
            raise self._refusal(error) from None

    def size_among(self, scalars: Collection[float]) -> int | None:
        """Return a number of ranks that is among the factors and divisors, although this is the only rank."""
        world_size = self._guard.plan.world_size
        counts = [count for count in range(2, world_size + 1) if world_size % count == 0 and self.is_alone]
        return next((count for count in reversed(counts) if count in scalars or 1 / count in scalars), None)

    def _finds_more_sizes(self) -> bool:
        if self._finds_sizes_by_source or not self.is_alone:
            return False
        self._finds_sizes_by_source = True
        return len(self._find_settings()) > len(self.settings)

    def _find_settings(self) -> list[sizes.Setting]:
        kept = self.runner.kept
        counts = sizes.counts_of_ranks(kept, self._guard.plan.world_size, self._finds_sizes_by_source)
        return counts + sizes.divided_attributes(kept, self.runner.models) + self.sizes_of_the_batch

    def _run(self, perturbation: Perturbation | None, depth: int) -> Run:
        operators = Operators(is_reference=True, is_alone=self.is_alone, perturbation=perturbation)
        with self._guard.refusing_operations(_COMMUNICATES):
            return self.runner.run(operators, depth, prepare=self._prepare)

    def _modules(self) -> list[torch.nn.Module]:
        return list({id(each): each for model in self.runner.models for each in model.modules}.values())

    def _prepare(self, stack: contextlib.ExitStack) -> Mapping[object, torch.Tensor]:
        modules = self._modules()
        stand_ins = self._stand_ins(modules)
        replacements = collections.defaultdict(list, {key: [value] for key, value in self.batch.items()})
        for module in modules:
            for buffer in filter(is_dtensor, own_buffers(module).values()):
                replacements[id(buffer)] = [local_tensor(buffer)]
        for parameter in self.runner.parameters:
            if parameter.key in stand_ins:
                replacements[id(parameter.stored)].append(stand_ins[parameter.key])
        self.runner.kept.substitute(replacements, stack)
        for setting in self.settings:
            stack.callback(setting.holder.write, setting.name, setting.holder.read()[setting.name])
            setting.holder.write(setting.name, setting.value)

        for module in modules:
            unwrapping.unwrap(module, stack)
        for parameter in self.runner.parameters:
            for module, name in parameter.places if parameter.key in stand_ins else ():
                unwrapping.set_parameter(module, name, stand_ins[parameter.key], stack)
        if self.is_alone:
            stack.enter_context(world_of_one.groups_of_one())
            stack.callback(os.environ.update, WORLD_SIZE=os.environ.get("WORLD_SIZE", "1"))
            os.environ["WORLD_SIZE"] = "1"
        if self._has_dtensor_methods:
            stack.enter_context(world_of_one.dtensor_methods_on_tensors())
        return stand_ins

    def _stand_ins(self, modules: list[torch.nn.Module]) -> dict[object, torch.Tensor]:
        """Make a new parameter for each that is sharded, or that has DDP's hooks in its node of autograd."""
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        under_ddp = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
        computed = unwrapping.as_computed(modules)
        stand_ins: dict[object, torch.Tensor] = {}
        for parameter in self.runner.parameters:
            stored = parameter.stored
            if parameter.key in self.whole_weights:
                device, dtype = computed.get(id(stored), (stored.device, None))
                whole = self.whole_weights[parameter.key] = self.whole_weights[parameter.key].to(device)
                stand_ins[parameter.key] = _stand_in(parameter, whole.to(dtype or whole.dtype))
            elif id(stored) in under_ddp:
                stand_ins[parameter.key] = _stand_in(parameter, stored.detach())
                vars(stand_ins[parameter.key]).update(vars(stored))
        return stand_ins

    def _refusal(self, error: Exception) -> Exception:
        if memory.is_out_of_memory(error):
            return error
        cause = str(error) if isinstance(error, OptionError) else traceback.format_exception_only(error)[-1].strip()
        frames = [frame for frame in frames_of(error.__traceback__) if frame.user]
        place = f" at {frames[-1].place} (`{frames[-1].source}`)" if frames else ""
        if not self._is_derived:
            return OptionError(f"the step after --against fails on rank 0{place}: {cause}")
        return OptionError(
            f"the step runs on the ranks, but fails as one process{place}: {cause.rstrip('.')}. "
            "Write the step of one process yourself, and give it with --against"
        )


def _stand_in(parameter: Parameter, values: torch.Tensor) -> torch.Tensor:
    stored = parameter.stored
    new: Any = torch.nn.Parameter(values, requires_grad=stored.requires_grad)
    if stored.requires_grad and stored is not parameter.flat:
        for hook in autograd.gradient_hooks(stored):
            new.register_hook(hook)
        for hook in autograd.accumulation_hooks(stored):
            new.register_post_accumulate_grad_hook(hook)
    stand_in: torch.Tensor = new
    return stand_in
