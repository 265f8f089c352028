"""torchtitan's own `Trainer.train_step`, on the CPU: a small Llama 3 with FSDP2, clipping and its usual metrics.

`make bench` installs torchtitan into build/torchtitan.
"""

import dataclasses
import gc
import itertools
import sys
import types
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule

VOCABULARY = 256
SEQUENCE = 32
BATCH = 2


def build():
    _import_for_cpu()
    from torchtitan.config import JobConfig
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    small = llama3.TransformerModelArgs(dim=64, n_layers=4, n_heads=4, vocab_size=VOCABULARY, multiple_of=64)
    spec = dataclasses.replace(
        llama3.get_train_spec(), model_args={"small": small}, build_tokenizer_fn=None, build_dataloader_fn=None
    )
    register_train_spec("small-llama3", spec)
    config = JobConfig()
    config.model.name = "small-llama3"
    config.model.flavor = "small"
    config.training.seq_len = SEQUENCE
    config.training.local_batch_size = BATCH
    config.training.mixed_precision_param = "float32"  # not every CPU is quick in bfloat16
    trainer = Trainer(config)
    gc.enable()  # the trainer turns it off, for later workloads too
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no PREMUL_SUM

    tokens = torch.randint(VOCABULARY, (BATCH, SEQUENCE + 1))
    batches = trainer.batch_generator(itertools.repeat(({"input": tokens[:, :-1]}, tokens[:, 1:])))

    def step():
        trainer.step += 1
        trainer.train_step(batches)

    return step


def _import_for_cpu():
    """torchtitan expects an accelerator. Nothing that is replaced here computes or communicates."""
    # Its kernels for experts import Triton, which a CPU build of torch lacks. Llama 3 calls none of them.
    sys.modules["torchtitan.models.moe.kernels"] = types.SimpleNamespace(generate_permute_indices=None)
    # Without an accelerator it falls back on CUDA, as it is imported.
    with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
        from torchtitan.components import metrics

    # It logs the device's name and memory, which torch.cpu does not tell.
    metrics.device_module = types.SimpleNamespace(
        current_device=torch.cpu.current_device,
        get_device_name=lambda _: "CPU",
        get_device_properties=lambda _: types.SimpleNamespace(total_memory=1),
        memory_stats=lambda _: {},
        reset_peak_memory_stats=lambda: None,
        empty_cache=lambda: None,
    )
