"""The part of a script that does what %dist_init did. A helper is written out only if the cells need it."""

from __future__ import annotations

from collections.abc import Collection

from nbdist._tools.export.steps import PoolShape

OWN_TO_A_RANK = frozenset({"rank", "world_size", "local_rank", "device", "gpu_id"})
IMPORTS = {"torch": "torch", "dist": "torch.distributed"}

_START = """\
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
local_rank = int(os.environ["LOCAL_RANK"])
gpu_id = local_rank % torch.cuda.device_count() if torch.cuda.is_available() else None
device = torch.device("cpu" if gpu_id is None else f"cuda:{gpu_id}")
if gpu_id is not None:
    torch.cuda.set_device(device)
"""

_DEFAULT_BACKEND = """\
a_gpu_each = int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()  # NCCL needs that
dist.init_process_group("cpu:gloo,cuda:nccl" if a_gpu_each else "gloo")
"""

_BETWEEN_CELLS = '''\
between_cells = dist.new_group(backend="gloo", timeout=datetime.timedelta(days=7))


def wait_for_all_ranks():
    """In the notebook, no rank began a cell before all had ended the one before."""
    torch.distributed.barrier(between_cells)
'''

_HELPERS = {
    "from_rank_0": '''\
def from_rank_0(value):
    """A copy of rank 0's value on every rank. GPU tensors arrive on the rank's own GPU."""
    import io

    file = io.BytesIO()
    torch.save(value, file)
    message = [file.getvalue()]
    torch.distributed.broadcast_object_list(message, src=0, group=between_cells)
    places = {f"cuda:{index}": str(device) for index in range(torch.cuda.device_count())}
    return torch.load(io.BytesIO(message[0]), map_location=places, weights_only=False)
''',
    "share_of": '''\
def share_of(value, index, count):
    """One of `count` slices. Where they cannot be equal, the first are one longer."""
    size, extra = divmod(len(value), count)
    return value[index * size + min(index, extra) : (index + 1) * size + min(index + 1, extra)]
''',
    "swap_random_state": '''\
def swap_random_state(put_aside=[]):
    """The notebook had random generators of its own: switch from the rank's to those, or back."""
    import random

    import numpy

    current = [random.getstate(), numpy.random.get_state(), torch.get_rng_state()]
    for restore, state in zip((random.setstate, numpy.random.set_state, torch.set_rng_state), put_aside):
        restore(state)
    put_aside[:] = current
''',
}

_ALIASES = {"display": "print", "__rank__": "rank", "__world_size__": "world_size"}

HELPER_NAMES = frozenset({*_HELPERS, "between_cells", "wait_for_all_ranks"})
PROVIDED = frozenset({*OWN_TO_A_RANK, *_ALIASES, *HELPER_NAMES, "torch", "dist", "subprocess"})


def preamble(pool: PoolShape, used: Collection[str], packages: Collection[str]) -> str:
    """`used` are the names that the cells read, and `packages` those that they import."""
    imports = "import datetime\nimport os\n" + "import subprocess\n" * ("subprocess" in used)
    environment = "".join(f"os.environ[{name!r}] = {value!r}\n" for name, value in pool.env.items())
    start = _START
    if {"accelerate", "transformers"} & set(packages):
        start += 'else:\n    os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or accelerate sees one process\n'
    backend = (pool.backend or "nccl").lower()
    start += _DEFAULT_BACKEND if "nccl" in backend else f"dist.init_process_group({backend!r})\n"
    start += "".join(f"{name} = {value}\n" for name, value in _ALIASES.items() if name in used)
    blocks = [imports, environment, "import torch\nimport torch.distributed as dist\n", start + _BETWEEN_CELLS]
    return "\n\n".join(["\n".join(filter(None, blocks)), *(code for name, code in _HELPERS.items() if name in used)])
