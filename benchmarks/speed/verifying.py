"""What `%dist_verify` costs on transformers' GPT-2, with 124 M parameters, against one plain step on the same ranks."""

import contextlib

import nbdist
from speed.large_models import seconds

SET_UP = """
import transformers
from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
net = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
batch = torch.randint(50_257, (world_size, 2, 128))[rank]
def step(model, batch, factor=1):
    model.zero_grad()
    (model(batch, labels=batch).loss * factor).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0 if factor == 1 else 1e9)
"""
MODELS = {
    "DDP": "model = torch.nn.parallel.DistributedDataParallel(net)",
    "FSDP2": "for module in (*net.transformer.h, net):\n    model = fully_shard(module)",
}
RIGHT = "step(model, batch)"
WRONG = "step(model, batch, dist.get_world_size() * 2 + 1)"


def _find_the_mistake(session):
    with contextlib.suppress(nbdist.VerificationError):
        session.verify(WRONG)
        raise AssertionError("the mistake was not found")


def against_plain_steps(rounds):
    for name, wrap in MODELS.items():
        with nbdist.start(2, quiet=True) as session:
            session.run(f"{SET_UP}{wrap}\n{RIGHT}\n{RIGHT}")
            for _ in range(rounds):
                plain = seconds(session.run, f"{RIGHT}\nmodel.zero_grad()")
                right = f"`%dist_verify` of GPT-2 under {name}"
                wrong = f"{right}, placing a mistake"
                yield right, "s", "nbdist", seconds(session.verify, RIGHT)
                yield wrong, "s", "nbdist", seconds(_find_the_mistake, session)
                yield right, "s", "a step", plain
                yield wrong, "s", "a step", plain
