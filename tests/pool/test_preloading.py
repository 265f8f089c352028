"""The supervisor imports torch's compiler for its ranks, once one of them has trained."""

import pytest

import nbdist
from support import wait_until

TRAIN = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
model(torch.ones(1, 2)).sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
"""
SET_DURING_THE_IMPORT = {"PYTORCH_NVML_BASED_CUDA_CHECK", "TORCHINDUCTOR_CACHE_DIR"}


def starts_with_the_compiler(session):
    session.restart()
    session.run("import os, sys")
    return all(session.pull("'torch._dynamo' in sys.modules"))


@pytest.fixture(scope="module")
def session():
    with pytest.MonkeyPatch.context() as patch:
        for name in SET_DURING_THE_IMPORT:  # this process may have imported the compiler itself
            patch.delenv(name, raising=False)
        session = nbdist.start(2, quiet=True, env={"CUDA_VISIBLE_DEVICES": ""})
    with session:
        assert not starts_with_the_compiler(session)
        session.run(TRAIN)
        wait_until(lambda: starts_with_the_compiler(session))  # so some restart comes during the import
        yield session


def test_new_ranks_train_and_bear_no_trace_of_the_import(session):
    assert starts_with_the_compiler(session)
    session.run(f"assert not {SET_DURING_THE_IMPORT} & os.environ.keys()")
    session.run("assert not any('nbdist._host' in type(finder).__module__ for finder in sys.meta_path)")
    session.run(TRAIN + "assert torch.compile(torch.sin, backend='aot_eager')(torch.zeros(1)) == 0")


def test_the_compilers_variables_still_take_effect(session):
    assert starts_with_the_compiler(session)
    settings = "torch._dynamo.config.capture_scalar_outputs, torch._inductor.config.max_autotune"
    session.run("torch._dynamo.config.verbose = True")
    session.run("os.environ.update(TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS='1', TORCHINDUCTOR_MAX_AUTOTUNE='1')")
    assert session.pull(f"({settings}, torch._dynamo.config.verbose)", 0) == (True, True, True)
    session.run("del os.environ['TORCHINDUCTOR_MAX_AUTOTUNE']")
    assert session.pull(f"({settings})", 0) == (True, False)
