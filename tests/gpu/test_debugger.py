"""The graphical debugger on NCCL, where a rank steps past a collective before its peer has joined it."""

import pytest

from support.debug_client import DebugClient

CELL = "%%distributed\nif rank:\n    late = True\ndist.all_reduce(t)\na = 1\nb = 2"


def test_variables_are_listed_while_the_gpu_waits_for_a_stopped_peer(gpus, new_notebook):
    if gpus < 2:
        pytest.skip("needs 2 GPUs")
    debugger = DebugClient(new_notebook)
    debugger.turn_on()
    new_notebook.run("%load_ext nbdist\n%dist_init -n 2")
    new_notebook.run("%%distributed\nt = torch.ones(1, device=device)\ndist.all_reduce(t)\nt.item()")
    cell = debugger.start(CELL, 3, 5)
    ahead, _ = debugger.wait_at("rank 0: <module>:5", "rank 1: <module>:3")
    assert "has not finished a collective" in debugger.variables(ahead)["t"]
    debugger.break_at(CELL, 6)
    debugger.move("continue")
    for frame in debugger.wait_at("rank 0: <module>:6", "rank 1: <module>:6"):
        assert debugger.evaluate(frame, "t.item()") == "4.0"
        assert debugger.variables(frame)["t"].startswith("tensor([4.]")
    debugger.move("continue")
    assert new_notebook.finish(cell).status == "ok"
