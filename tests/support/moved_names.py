"""Stands in for a new version of torch, in which a private name has moved."""

import os

_HOOK = """
import operator, sys

class Hook:
    def find_spec(self, name, *_):
        if name == "nbdist._torch.names":
            import torch.distributed
            for path in {paths!r}:
                owner, _, attribute = path.rpartition(".")
                delattr(operator.attrgetter(owner)(torch), attribute)

sys.meta_path.insert(0, Hook())
"""


def without_name(folder, *paths):
    """The environment of a pool whose torch lacks these names by the time that nbdist looks for them."""
    (folder / "sitecustomize.py").write_text(_HOOK.format(paths=paths))
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": search, "CUDA_VISIBLE_DEVICES": ""}
