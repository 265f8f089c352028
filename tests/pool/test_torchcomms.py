"""Groups that torch would make with TorchComms are refused. A stand-in takes the package's place."""

import pytest
from torch.distributed import distributed_c10d

import nbdist
from support import PATIENCE

pytestmark = pytest.mark.skipif(not hasattr(distributed_c10d, "_TORCHCOMM_AVAILABLE"), reason="needs a newer torch")

IS_INSTALLED = """
import sys
from nbdist._process import after_import
name = "torch.distributed.distributed_c10d"
after_import.register(name, lambda: vars(sys.modules[name]).update(_TORCHCOMM_AVAILABLE=True))
"""


def test_a_pool_does_not_start(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(IS_INSTALLED)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(nbdist.StartupError, match="Unset TORCH_DISTRIBUTED_USE_TORCHCOMMS"):
        nbdist.start(1, env={"TORCH_DISTRIBUTED_USE_TORCHCOMMS": "1"})


@pytest.mark.parametrize("call", ["dist.new_group()", "dist.init_process_group()"])
def test_a_cell_that_turns_it_on_makes_no_group(warm_pool, call):
    cell = f"""
from unittest import mock
with mock.patch.object(dist.distributed_c10d, "_TORCHCOMM_AVAILABLE", True), dist.config.patch(use_torchcomms=True):
    {call}"""
    with pytest.raises(nbdist.RankError, match="cannot guard or free groups that use TorchComms"):
        warm_pool(1).run(cell, timeout=PATIENCE)
