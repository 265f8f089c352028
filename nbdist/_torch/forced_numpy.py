"""The patch on `Tensor.numpy`, which with `force=True` waits for the GPU while it holds the GIL.

That read passes no operator of its own, so only the method can be patched. Dynamo would notice that, under a mode or
for a subclass, and break its graph. So the patch goes for good before anything is compiled.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from nbdist._process import after_import
from nbdist._torch import patches
from nbdist._torch.names import native


def watch(before_read: Callable[[torch.device], None]) -> None:
    """Call back before `numpy(force=True)` reads a GPU, until this process first uses torch's compiler."""
    original = torch.Tensor.numpy

    @functools.wraps(original)
    def numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
        if not force:
            return original(tensor)
        with native.DisableTorchFunction():
            if tensor.is_cuda:
                before_read(tensor.device)
        return original(tensor, force=force)

    def remove() -> None:
        if vars(torch.Tensor).get("numpy") is numpy:
            del torch.Tensor.numpy  # which uncovers that of its base class

    with patches.feature("numpy behind a collective"):
        patches.replace(torch.Tensor, "numpy", numpy)
    after_import.register("torch._dynamo", functools.partial(_before_compiling, remove))


def _before_compiling(remove: Callable[[], None]) -> None:
    """Have `remove` called before the first use of the compiler, or now if that cannot be arranged."""
    with patches.feature("numpy behind a collective"):
        patches.on_rollback(remove)
        context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
        forget_methods = sys.modules["torch._dynamo.trace_rules"].get_tensor_method.cache_clear
        original = context.__init__

        @functools.wraps(original)
        def initialise(*arguments: Any, **named: Any) -> None:
            remove()
            forget_methods()
            original(*arguments, **named)

        patches.replace(context, "__init__", initialise)
