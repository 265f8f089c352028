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

_ONE_HASH_SEED = """\
import sys

# In the notebook, a set of strings had the same order on all ranks. Python reads this seed only as it starts.
if __name__ == "__main__" and "PYTHONHASHSEED" not in os.environ:
    os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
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
    "bring_along": '''\
def bring_along(name, value):
    """A global of pushed code. It replaces only an earlier one that the rank has left as it came."""
    import hashlib
    import io

    def mark(value):
        file = io.BytesIO()
        torch.save(value, file)
        return id(value), hashlib.sha256(file.getbuffer()).digest()

    if name in globals():
        address, checksum = came_along.get(name, (None, None))
        if address != id(globals()[name]) or checksum != mark(globals()[name])[1] or checksum == mark(value)[1]:
            return
    globals()[name], came_along[name] = value, mark(value)


came_along = {}
''',
    "notebook_globals": '''\
@contextlib.contextmanager
def notebook_globals(**names):
    """Functions that were pushed see the rank's globals. Within this block they see the notebook's."""
    space = globals()
    of_the_rank = {name: space.pop(name) for name in names if name in space}
    space.update({name: space.pop(other) for name, other in names.items() if other in space})
    yield
    space.update({other: space.pop(name) for name, other in names.items() if name in space}, **of_the_rank)
''',
    "ranks_follow": '''\
@contextlib.contextmanager
def ranks_follow():
    """What rank 0 changes in its folder, environment and search path within this block, all ranks change."""
    import os
    import sys

    folder, before, path = os.getcwd(), os.environ.copy(), sys.path[:]
    yield
    changed = {name: os.getenv(name) for name in {*before, *os.environ} if os.getenv(name) != before.get(name)}
    message = [os.getcwd() != folder and os.getcwd(), changed, sys.path != path and sys.path]
    torch.distributed.broadcast_object_list(message, src=0, group=between_cells)
    os.chdir(message[0] or folder)
    sys.path[:] = message[2] or path
    for name, value in message[1].items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
''',
    "swap_setting": '''\
def swap_setting(read, write, default, put_aside={}):
    """The notebook had settings of its own: switch from the rank's to that, or back."""
    other, put_aside[read] = put_aside.get(read, default), read()
    write(other)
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

HELPER_NAMES = frozenset({*_HELPERS, "between_cells", "came_along", "wait_for_all_ranks"})
PROVIDED = frozenset({*OWN_TO_A_RANK, *_ALIASES, *HELPER_NAMES, "torch", "dist", "subprocess"})


def preamble(pool: PoolShape, used: Collection[str], packages: Collection[str], has_sets: bool) -> str:
    """`used` are the names that the cells read, and `packages` those that they import."""
    imports = "import contextlib\n" if "notebook_globals" in used or "ranks_follow" in used else ""
    imports += "import datetime\nimport os\n"
    if "subprocess" in used:
        imports += "import subprocess\n"
    if has_sets or not {"set", "frozenset", "hash"}.isdisjoint(used):
        imports += _ONE_HASH_SEED
    environment = "".join(f"os.environ[{name!r}] = {value!r}\n" for name, value in pool.env.items())
    start = _START
    if {"accelerate", "transformers"} & set(packages):
        start += 'else:\n    os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or accelerate sees one process\n'
    backend = (pool.backend or "nccl").lower()
    start += _DEFAULT_BACKEND if "nccl" in backend else f"dist.init_process_group({backend!r})\n"
    start += "".join(f"{name} = {value}\n" for name, value in _ALIASES.items() if name in used)
    blocks = [imports, environment, "import torch\nimport torch.distributed as dist\n", start + _BETWEEN_CELLS]
    return "\n\n".join(["\n".join(filter(None, blocks)), *(code for name, code in _HELPERS.items() if name in used)])
