"""What the stack says of an operation: who has issued it, for which unit, and whether its error would be caught."""

import sys
import types

import pytest

from nbdist._process import except_blocks
from nbdist._protocol import facts
from nbdist._torch import call_sites, fsdp_units

C10D = "distributed/distributed_c10d.py"
DDP = "nn/parallel/distributed.py"
AUTOGRAD = "autograd/graph.py"
FSDP1 = "distributed/fsdp/_runtime_utils.py"
FSDP2 = "distributed/fsdp/_fully_shard/_fsdp_param_group.py"
DTENSOR = "distributed/tensor/_api.py"
ALL_REDUCE = (C10D, "all_reduce")
GATHER_OBJECT = (C10D, "gather_object")


def frame_of(file, function, back, variables=None):
    code = types.SimpleNamespace(co_filename=file, co_name=function)
    return types.SimpleNamespace(f_code=code, f_lineno=7, f_back=back, f_locals=variables or {})


def stack(calls):
    """Return the innermost of these frames of torch's, which are given outermost first, below one of the user's."""
    frame = frame_of("/project/train.py", "main", None)
    for file, function, *variables in calls:
        frame = frame_of(f"/venv/site-packages/torch/{file}", function, frame, *variables)
    return frame


@pytest.mark.parametrize(
    ("calls", "issuer", "is_native"),
    [
        ([], "", False),
        ([("nn/modules/batchnorm.py", "forward"), ALL_REDUCE], "", False),
        ([GATHER_OBJECT, (C10D, "gather")], "gather_object", False),
        ([(AUTOGRAD, "_engine_run_backward")], facts.DDP_GRADIENTS, True),
        ([(AUTOGRAD, "_engine_run_backward"), ALL_REDUCE], "", False),
        ([(DDP, "__init__"), ("distributed/utils.py", "_sync_params_and_buffers")], facts.DDP_SETUP, True),
        ([(DDP, "_pre_forward")], facts.DDP_REBUILD, True),
        ([(DDP, "_pre_forward"), (DDP, "_distributed_broadcast_coalesced")], facts.DDP_BUFFERS, True),
        ([("distributed/algorithms/join.py", "__exit__"), (DDP, "post_hook"), ALL_REDUCE], facts.DDP_JOIN, False),
        ([(FSDP2, "unshard"), ALL_REDUCE], facts.FSDP, False),
        ([(FSDP2, "unshard"), (DTENSOR, "redistribute")], facts.DTENSOR, False),
        ([(DTENSOR, "full_tensor"), (DTENSOR, "redistribute")], facts.FULL_TENSOR, False),
        ([("distributed/checkpoint/utils.py", "save"), (DTENSOR, "full_tensor")], facts.CHECKPOINT, False),
        ([("distributed/pipelining/stage.py", "forward"), GATHER_OBJECT], facts.PIPELINE, False),
    ],
)
def test_who_has_issued_an_operation(calls, issuer, is_native):
    frame, *rest = call_sites.find_issuer(stack(calls))
    assert (frame.f_code.co_name, frame.f_lineno, *rest) == ("main", 7, issuer, is_native)


def test_a_call_without_a_frame_comes_from_ddps_reducer():
    _, issuer, is_native = call_sites.find_issuer(None)
    assert (issuer, is_native) == (facts.DDP_GRADIENTS, True)


@pytest.mark.parametrize(
    ("call", "unit"),
    [
        ((FSDP2, "unshard", {"self": types.SimpleNamespace(_module_fqn="layers.1")}), "for layers.1"),
        ((FSDP2, "unshard", {"self": types.SimpleNamespace(_module_fqn="")}), ""),
        ((FSDP1, "_reduce_grad", {"handle": types.SimpleNamespace(_handle_index=2)}), "for wrapped module 2"),
        ((DTENSOR, "unshard", {"self": types.SimpleNamespace(_module_fqn="layers.1")}), ""),
    ],
)
def test_the_unit_of_fsdp(call, unit):
    assert fsdp_units.unit_of(stack([call, ALL_REDUCE])) == unit


@pytest.mark.parametrize(
    ("source", "is_caught"),
    [
        ("wait()", False),
        ("try:\n    wait()\nexcept RuntimeError:\n    pass", True),
        ("try:\n    wait()\nexcept:\n    pass", True),
        ("try:\n    wait()\nexcept (KeyError, dist.DistBackendError):\n    pass", True),
        ("try:\n    wait()\nexcept KeyError:\n    pass", False),
        ("try:\n    wait()\nexcept Exception:\n    print()\n    raise", False),
        ("try:\n    wait()\nfinally:\n    pass", False),
        ("try:\n    1 / 0\nexcept Exception:\n    wait()", False),
        ("def step():\n    wait()\ntry:\n    step()\nexcept Exception:\n    pass", True),
    ],
)
def test_whether_the_user_would_catch_a_time_out(tmp_path, source, is_caught):
    script = tmp_path / "train.py"
    script.write_text(source)
    answers = []

    def wait():
        answers.append(except_blocks.would_catch(sys._getframe()))

    exec(compile(source, str(script), "exec"), {"wait": wait})
    assert answers == [is_caught]
