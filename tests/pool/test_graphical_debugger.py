"""JupyterLab's debugger on the ranks, through a real kernel's debug requests."""

import os
import signal

import pytest

from support import wait_until
from support.debug_client import DebugClient
from support.notebook import Notebook

START = "%load_ext nbdist\n%dist_init -n 2 --env CUDA_VISIBLE_DEVICES="


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """The debugger is on before nbdist is loaded, and before the pool starts."""
    with Notebook(tmp_path_factory.mktemp("debugger")) as notebook:
        client = DebugClient(notebook)
        client.turn_on()
        notebook.run(START)
        yield client


@pytest.fixture
def debugger(client):
    yield client
    client.clear()
    client.notebook.run("%sync")
    client.notebook.until(lambda: client.thread is None)


def both(function, line):
    return [f"rank {rank}: {function}:{line}" for rank in (0, 1)]


def finish(debugger, cell):
    debugger.clear()
    debugger.move("continue")
    assert debugger.notebook.finish(cell).status == "ok", cell.text
    return cell.text


def test_ranks_stop_with_their_own_variables_and_step_across_a_collective(debugger):
    cell = debugger.start(
        "%%distributed\nt = torch.tensor([rank + 1.0])\ndist.all_reduce(t)\nu = [2 * x for x in range(3)]\nprint(t)", 3
    )
    frames = debugger.wait_at(*both("<module>", 3))
    assert [debugger.variables(frame)["t"] for frame in frames] == ["tensor([1.])", "tensor([2.])"]
    assert debugger.variables(frames[0], "t")["dtype"] == "torch.float32"
    assert debugger.request("debugInfo")["stoppedThreads"] == [debugger.thread]
    assert "may not communicate" in debugger.evaluate(frames[0], "dist.all_reduce(t)")
    assert "NameError" in debugger.evaluate(frames[0], "nothing")
    debugger.evaluate(frames[1], "t += 10")
    debugger.move("next")
    frames = debugger.wait_at(*both("<module>", 4))
    assert [debugger.evaluate(frame, "t.item()") for frame in frames] == ["13.0", "13.0"]
    rich = debugger.request("richInspectVariables", variableName="t", frameId=frames[0]["id"])
    assert rich["data"]["text/plain"] == "tensor([13.])"
    debugger.move("next")
    debugger.wait_at(*both("<module>", 5))
    assert "tensor([13.])" in finish(debugger, cell)


def test_stepping_into_and_out_of_a_function_of_an_earlier_cell(debugger):
    definition = "%%distributed\ndef scale(x):\n    k = rank + 2\n    y = x * k\n    return y\n"
    debugger.notebook.run(definition)
    cell = debugger.start("%%distributed\nz = scale(10)\nprint('z is', z)", 2)
    debugger.wait_at(*both("<module>", 2))
    debugger.move("stepIn")
    frame, *_ = debugger.wait_at(*both("scale", 3), *both("<module>", 2))
    assert frame["source"]["path"] == debugger.break_at(definition, 4)
    debugger.move("continue")
    frames = debugger.wait_at(*both("scale", 4), *both("<module>", 2))
    assert debugger.evaluate(frames[1], "k = 7; [k * i for i in (1, 2)]") == "[7, 14]"
    assert debugger.variables(frames[1]) == {"k": "7", "x": "10"}
    debugger.move("stepOut")
    debugger.wait_at(*both("<module>", 3))
    text = finish(debugger, cell)
    assert ("z is 20" in text, "z is 70" in text) == (True, True)


def test_a_waiting_rank_is_shown_and_joins_the_step_that_frees_it_with_no_alarm(debugger):
    code = "%%distributed --timeout 2\nmine = rank + 5\nif rank:\n    mine += 1\ndist.barrier()\nprint(mine)"
    cell = debugger.start(code, 4)
    waiting, _ = debugger.wait_at("rank 0 (waits in barrier): <module>:5", "rank 1: <module>:4")
    assert debugger.variables(waiting)["mine"] == "5"
    assert "has not stopped" in debugger.evaluate(waiting, "mine")
    debugger.notebook.until(lambda: cell.reports and cell.report["kind"] == "waiting")  # this takes 3 s
    assert (cell.report["blame"], cell.report["ranks"][1]["state"]) == ([1], "debugger")
    debugger.move("next")
    debugger.wait_at("rank 0 (waits in barrier): <module>:5", "rank 1: <module>:5")
    debugger.move("next")
    debugger.wait_at(*both("<module>", 6))
    finish(debugger, cell)


@pytest.mark.parametrize("top", ["%%local\n", "\n\n%pwd\n"])
def test_a_function_that_is_pushed_in_the_cell_that_defines_it(debugger, top):
    definition = f"{top}def pushed(x):\n    return x + 1\n%dist_push pushed\n"
    debugger.turn_off()  # IPython drops a cell's first blank lines only while the debugger is off
    debugger.notebook.run(definition)
    debugger.turn_on()
    line = top.count("\n") + 2
    path = debugger.break_at(definition, line)
    cell = debugger.notebook.submit("%%distributed\npushed(rank)")
    frame, *_ = debugger.wait_at(*both("pushed", line), *both("<module>", 2))
    assert frame["source"]["path"] == path
    finish(debugger, cell)


def test_a_function_that_has_come_from_another_rank(debugger):
    definition = "%%rank 0\ndef copied():\n    return 1"
    debugger.notebook.run(definition)
    debugger.notebook.run("%dist_push copied --from-rank 0 -r 1")
    debugger.break_at(definition, 3)
    cell = debugger.notebook.submit("%%rank 1\ncopied()")
    debugger.wait_at("rank 1: copied:3", "rank 1: <module>:2")
    finish(debugger, cell)


def test_a_file_and_a_condition_on_one_rank(debugger):
    file = debugger.notebook.folder / "helper.py"
    file.write_text("def add_up(n):\n    total = 0\n    for i in range(n):\n        total += i\n    return total\n")
    debugger.break_at("", 4, path=file, condition="i == 3")
    cell = debugger.notebook.submit("%%rank 1\nimport helper\nhelper.add_up(5)")
    frame, _ = debugger.wait_at("rank 1: add_up:4", "rank 1: <module>:3")
    assert (frame["source"]["path"], debugger.variables(frame)["total"]) == (str(file), "3")
    finish(debugger, cell)


def test_in_auto_mode_the_first_line_stops_the_ranks_and_a_local_cell_stops_the_kernel(debugger):
    debugger.notebook.run("%dist_mode -e")
    cell = debugger.start("a = rank\nb = a", 1)
    debugger.wait_at(*both("<module>", 1))
    finish(debugger, cell)
    debugger.notebook.run("%dist_mode -d")
    cell = debugger.start("here = 41\nhere += 1", 2)
    debugger.notebook.until(lambda: debugger.thread and debugger.frames()[0]["name"] == "<module>")
    assert debugger.evaluate(debugger.frames()[0], "here") == "41"
    finish(debugger, cell)
    debugger.notebook.until(lambda: debugger.thread is None)  # pydevd may tell of that after the cell has ended
    debugger.notebook.run("items = [here]")
    (items,) = (each for each in debugger.request("inspectVariables")["variables"] if each["name"] == "items")
    assert "'42'" in str(debugger.request("variables", variablesReference=items["variablesReference"]))


def test_a_running_background_cell_takes_a_pause_and_a_new_breakpoint(debugger):
    code = (
        "%%distributed --background\nimport time\ngo_on = True\n"
        "while go_on: open(f'began{rank}', 'w').close(); time.sleep(0.01)\ndone = 1\nprint('over')"
    )
    debugger.notebook.run(code)
    wait_until(lambda: all((debugger.notebook.folder / f"began{rank}").exists() for rank in (0, 1)))
    debugger.move("pause")
    for frame in debugger.wait_at(*both("<module>", 4)):
        debugger.evaluate(frame, "go_on = False")
    debugger.break_at(code, 6)
    debugger.move("continue")
    debugger.wait_at(*both("<module>", 6))
    finish(debugger, debugger.notebook.submit("%dist_wait"))


def test_a_pause_is_refused_at_a_breakpoint_and_breakpoints_work_during_and_after_one(debugger):
    notebook = debugger.notebook
    code = (
        "%%distributed --background\nweight = torch.ones(1, requires_grad=True)\nsgd = torch.optim.SGD([weight], 0.1)\n"
        "go_on = True\nfor _ in iter(lambda: go_on, False):\n    dist.barrier()\n    sgd.step()"
    )
    notebook.finish(debugger.start(code, 7))
    debugger.wait_at(*both("<module>", 7))
    assert "in the debugger" in notebook.attempt("%dist_pause").text
    debugger.clear()
    debugger.move("continue")
    wait_until(lambda: notebook.attempt("%dist_pause").status == "ok")  # once the ranks have said that they go on
    cell = debugger.start("%%distributed\nx = 1", 2)
    debugger.wait_at(*both("<module>", 2), *both("<module>", 5))
    finish(debugger, cell)
    debugger.break_at(code, 6)
    notebook.run("%dist_resume")
    for frame in debugger.wait_at(*both("<module>", 6)):
        debugger.evaluate(frame, "go_on = False")
    finish(debugger, notebook.submit("%dist_wait"))


def test_the_stop_button_ends_the_cell_where_it_is(debugger):
    cell = debugger.start("%%distributed\nreached = False\nif rank:\n    reached = True\ndist.barrier()", 4)
    debugger.wait_at("rank 0 (waits in barrier): <module>:5", "rank 1: <module>:4")
    debugger.notebook.manager.interrupt_kernel()
    assert debugger.notebook.finish(cell).report["kind"] == "interrupted"
    debugger.notebook.run("%%distributed\nassert not reached")


def test_a_rank_that_dies_leaves_the_view_and_its_replacement_stops_too(debugger):
    code = "%%distributed\nimport os\ndist.barrier()"
    cell = debugger.start(code, 3)
    frames = debugger.wait_at(*both("<module>", 3))
    os.kill(int(debugger.evaluate(frames[1], "os.getpid()")), signal.SIGKILL)
    debugger.wait_at("rank 0: <module>:3")
    debugger.move("continue")
    assert debugger.notebook.finish(cell).report["kind"] == "died"
    cell = debugger.notebook.submit(code)
    debugger.wait_at(*both("<module>", 3))
    finish(debugger, cell)


def test_breakpoints_that_will_be_ignored_say_so(debugger):
    code = (
        "%%distributed\nimport threading\n# a comment\ndef aside():\n    return 1\n"
        "thread = threading.Thread(target=aside)\nthread.start()\nthread.join()"
    )
    text = debugger.notebook.finish(debugger.start(code, 3, 5)).text
    assert "line 3 is ignored, since the ranks run no code" in text
    assert "line 5 is ignored where a rank runs it in a thread" in text


@pytest.mark.parametrize("commands", ["c", "nc"])
def test_pdb_and_a_breakpoint_in_one_cell(debugger, commands):
    debugger.break_at(code := "%%rank 0\nif True:\n    breakpoint()\n    x = 1\n    y = 2", 5)
    cell = debugger.notebook.submit(code, allow_stdin=True)
    for count, command in enumerate(commands, 1):
        debugger.notebook.until(lambda count=count: len(cell.prompts) == count)
        debugger.notebook.client.input(command)
    debugger.wait_at("rank 0: <module>:5")
    finish(debugger, cell)


def test_a_front_end_that_lists_threads_gets_one_for_each_rank_and_turning_off_lets_them_go(debugger):
    cell = debugger.start("%%distributed\nimport sys\ndist.barrier()", 3)
    debugger.wait_at(*both("<module>", 3))
    threads = debugger.request("threads")["threads"]
    assert [thread["name"] for thread in threads] == ["rank 0", "rank 1"]
    (frame,) = debugger.request("stackTrace", threadId=threads[1]["id"])["stackFrames"]
    assert (frame["name"], debugger.evaluate(frame, "rank")) == ("<module>", "1")
    debugger.turn_off()
    assert debugger.notebook.finish(cell).status == "ok"
    debugger.notebook.run("%%distributed\nassert sys.gettrace() is None and 'debugpy' not in sys.modules")
    debugger.turn_on()
    cell = debugger.start("%%distributed\nx = 1", 2)
    debugger.wait_at(*both("<module>", 2))
    finish(debugger, cell)


def test_the_requests_of_vs_codes_run_by_line_visit_each_line_once(debugger):
    """It breaks on the first line that is no comment, steps in, and steps again if two stops are at one place."""
    gate = debugger.notebook.folder / "gate"
    debugger.notebook.run(f"%%distributed\nimport os, time\ngate = {str(gate)!r}")
    wait = "any(time.sleep(0.01) for _ in iter(lambda: not rank or os.path.exists(gate), True))"
    debugger.notebook.run(f"%%distributed\nexec('def wait(): {wait}')")
    code = "# why\n%%distributed\n\n# first\nx = rank\nwait()\nprint('x is', x)"
    debugger.turn_off()
    debugger.request("initialize", clientID="vscode", adapterID="Python Kernel Debug Adapter")
    debugger.request("attach", justMyCode=True)
    debugger.break_at(code, 2)
    debugger.request("configurationDone")
    debugger.request("threads")
    cell = debugger.notebook.submit(code)
    for line in (5, 6):
        debugger.wait_at(f"<module>:{line}")
        debugger.move("stepIn")
    debugger.wait_at("<module>:7")
    assert debugger.thread_names() == ["rank 0", "rank 1 (running)"]
    debugger.events.clear()
    gate.touch()
    debugger.notebook.until(lambda: "invalidated" in debugger.events)
    wait_until(lambda: debugger.thread_names() == ["rank 0", "rank 1"])
    debugger.move("stepIn")
    assert "x is 1" in debugger.notebook.finish(cell).text and "ignored" not in cell.text
    assert "stopped" not in debugger.events
    debugger.turn_off()
    debugger.turn_on()


def test_an_editor_that_attaches_pydevd_itself_is_told_that_its_breakpoints_are_ignored(debugger):
    debugger.break_at("x = 1", 1)
    code = "import nbdist._magics.debugging.bridge as bridge\nbridges, bridge._bridges = bridge._bridges, {}"
    debugger.notebook.run(code)  # as in a kernel that has no debug requests
    text = debugger.notebook.run("%%distributed\npass").text
    debugger.notebook.run("bridge._bridges = bridges")
    assert "breakpoints do not stop the ranks" in text


def test_a_kept_pool_is_debugged_by_a_kernel_that_attaches_and_goes_on_when_that_kernel_dies(tmp_path, new_notebook):
    """Here the debugger is turned on after nbdist is loaded."""
    (tmp_path / "train.py").write_text(
        "import os, time\nwhile not os.path.exists('enough'):\n    time.sleep(0.01)\nprint('trained')\n"
    )
    new_notebook.run(f"{START} --keep debugged")
    try:
        new_notebook.run("%%distributed\nimport nbdist._rank.debugging.target as t\nt.SECONDS_UNTIL_ABANDONED = 5")
        new_notebook.run("%dist_run --background train.py")
        with Notebook(tmp_path) as other:
            other.run("%load_ext nbdist\n%dist_attach debugged")
            debugger = DebugClient(other)
            debugger.turn_on()
            debugger.break_at("", 3, path=tmp_path / "train.py")
            debugger.wait_at(*both("<module>", 3))
            (tmp_path / "enough").touch()
        text = new_notebook.run("%dist_wait\n%dist_log").text
        assert ("debugger no longer answers" in text, "trained" in text) == (True, True)
    finally:
        new_notebook.run("%dist_shutdown")
