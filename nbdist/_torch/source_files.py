"""The files of torch by which nbdist recognises what a thread is doing. This module does not import torch."""

from __future__ import annotations


def is_of_inductor(file: str) -> bool:
    """Whether the file is part of torch.compile's back end, which builds kernels in pools of its own."""
    return "torch/_inductor/" in file


def formats_tensors(file: str) -> bool:
    return file.endswith("torch/_tensor_str.py")


def is_of_distributed(file: str) -> bool:
    return "torch/distributed/" in file


def is_of_a_service_thread(file: str) -> bool:
    """Whether the file runs a thread that torch keeps for itself: to pin a loader's batches, or to compile."""
    return "_utils/pin_memory.py" in file or is_of_inductor(file)
