"""Small models of transformers, with their dropout, under each kind of parallelism that `%dist_verify` derives."""

SET_UP = """
import tempfile, transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh(device.type, (world_size,))
def network(kind):
    sizes = dict(vocab_size=256, bos_token_id=0, eos_token_id=0, use_cache=False)
    if kind == "GPT-2":
        net = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=3, n_embd=64, n_head=4, **sizes))
        return net.to(device), net.transformer.h
    sizes |= dict(num_hidden_layers=3, hidden_size=64, intermediate_size=128, attention_dropout=0.1)
    net = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes))
    return net.to(device), net.model.layers

def prepare(kind, parallelism, dtype, seed):
    global model, batch, step
    torch.manual_seed(seed)
    net, layers = network(kind)
    tokens = torch.randint(256, (world_size, 2, 32))[0 if parallelism == "tensor parallelism" else rank].to(device)
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens.clone()}
    def step(model, batch):
        model(**batch).loss.backward()
    if parallelism == "DDP":
        model = nn.parallel.DistributedDataParallel(net.to(dtype))
    elif parallelism == "FSDP1":
        model = FullyShardedDataParallel(net, mixed_precision=MixedPrecision(dtype), device_id=device)
    elif parallelism == "FSDP2":
        for module in (*layers, net):
            model = fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    elif parallelism == "tensor parallelism":
        columns = "self_attn.q_proj self_attn.k_proj self_attn.v_proj mlp.gate_proj mlp.up_proj".split()
        plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
        plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
        model = parallelize_module(net.to(dtype), mesh, plan)
    else:
        model, step = with_a_trainer(net, dtype)

def with_a_trainer(net, dtype):
    from accelerate.state import AcceleratorState
    AcceleratorState._reset_state(reset_partial_state=True)
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), use_cpu=device.type == "cpu", bf16=dtype is torch.bfloat16, report_to=[]
    )
    trainer = transformers.Trainer(net, arguments)
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    batch["labels"][:, : 4 + 10 * rank] = -100
    def step(model, batch):
        count = trainer._get_num_items_in_batch([batch], device)
        trainer.training_step(model, batch, count)
    return trainer.accelerator.prepare(net), step
"""

COMBINATIONS = [
    (kind, parallelism)
    for kind in ("GPT-2", "Llama")
    for parallelism in ("DDP", "FSDP1", "FSDP2", "tensor parallelism", "Trainer")
    if (kind, parallelism) != ("GPT-2", "tensor parallelism")  # its Conv1D has no style in torch
]


def prepare(session, kind, parallelism, dtype, seed):
    session.run(f"prepare({kind!r}, {parallelism!r}, torch.{dtype}, {seed})")
