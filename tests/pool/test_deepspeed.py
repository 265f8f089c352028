"""DeepSpeed lies in a folder of its own, since accelerate and transformers would import it in every other test."""

from pathlib import Path

import nbdist
from support import PATIENCE, require
from support.faults import failure_of

PACKAGES = Path(__file__).parents[2] / "build" / "deepspeed"
ENGINE = """
import deepspeed
# It would compile an operator, to reduce beside torch. `deepspeed.comm.torch` as an attribute is torch itself.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
def make():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 1))
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}
    return deepspeed.initialize(model=net, optimizer=torch.optim.Adam(net.parameters()), config=config)[0]
def step(fails=False):
    loss = engine(torch.full((2, 4), rank + 1.0)).sum()
    assert not fails
    engine.backward(loss)
    engine.step()
    return loss.item()
engine = make()
assert deepspeed.comm.comm.cdb.shm_comm_op is None
losses = [step(), step()]
"""


def test_an_engine_that_was_cut_in_mid_step_is_named_until_it_is_built_again():
    require(PACKAGES.is_dir(), "needs DeepSpeed, which `make test` installs")
    with nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}) as session:
        session.run(f"import sys\nsys.path.append({str(PACKAGES)!r})\n{ENGINE}", timeout=2 * PATIENCE)
        error = failure_of(session, "typo")
        assert "Not checked: `engine`" in str(error) and "was cut" not in str(error) and "intact" not in str(error)
        for cell in ("step(fails=rank == 1)", "typo"):
            error = failure_of(session, cell)
            assert "cut in mid-step and must be built again" in str(error) and error.report.commands == []
        session.run("engine = make()\nassert [step(), step()] == losses")
        assert "was cut" not in str(failure_of(session, "typo"))
