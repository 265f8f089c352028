"""The debugger and input(), through the notebook's input box."""

import pytest


def test_post_mortem_opens_on_the_blamed_rank_at_the_users_frame(notebook):
    notebook.attempt(
        "%%distributed\ndef f(size):\n    torch.nn.Linear(2, 2)(torch.ones(size))\nf(2 + 5 * rank)\ndist.barrier()"
    )
    cell = notebook.run("%dist_debug", answers=["p size * 6", "q"])
    assert cell.prompts == ["(rank 1) pdb> "] * 2
    assert "42" in cell.text
    notebook.run("%sync")


def test_after_a_hang_it_opens_where_the_rank_waited(notebook):
    notebook.attempt("%%distributed\ndef f(word):\n    dist.barrier()\nif rank == 0: f('inside')")
    assert "INSIDE" in notebook.run("%dist_debug", answers=["p word.upper()", "c"]).text
    assert "1001" in notebook.run("%dist_debug 1", answers=["p rank + 1000", "c"]).text


@pytest.mark.parametrize(
    "stop", ["if rank == 0: breakpoint()", "dist.breakpoint(0)", "if rank == 0: import pdb; pdb.set_trace()"]
)
def test_a_breakpoint_steps_and_changes_variables(notebook, stop):
    cell = notebook.run(
        f"%%distributed\ndef f():\n    t = torch.ones(1)\n    {stop}\n    t += 1\n"
        "    dist.all_reduce(t)\n    return t.item()\n"
        "f()",
        answers=["n", "t.mul_(10)", "c"],
    )
    assert "13.0" in cell.text


def test_the_others_wait_with_no_alarm_and_no_time_out(notebook):
    cell = notebook.submit("%%distributed --timeout 2\nif rank: breakpoint()\ndist.barrier()", allow_stdin=True)
    notebook.until(lambda: cell.prompts and cell.reports and cell.report["kind"] == "waiting")
    assert (cell.report["blame"], cell.report["ranks"][1]["state"]) == ([1], "debugger")
    notebook.client.input("c")
    assert notebook.finish(cell).status == "ok"


def test_switching_between_stopped_ranks_and_continuing_them_all(notebook):
    cell = notebook.submit("%%distributed\nbreakpoint()\nprint('resumed')", allow_stdin=True)
    notebook.until(lambda: cell.prompts and cell.reports and {r["state"] for r in cell.report["ranks"]} == {"debugger"})
    for count, command in enumerate(["rank 0", "rank 1", "p rank + 1000"], 2):
        notebook.client.input(command)
        notebook.until(lambda count=count: len(cell.prompts) == count)
    notebook.client.input("continue all")
    assert notebook.finish(cell).status == "ok"
    assert cell.prompts[1:] == ["(rank 0) pdb> ", "(rank 1) pdb> ", "(rank 1) pdb> "]
    assert "1001" in cell.text
    assert "resumed" in cell.text


@pytest.mark.parametrize("leave", ["exit()", "quit", "exit(0)", "import sys; sys.exit()"])
def test_leaving_interact_returns_to_the_debugger(notebook, leave):
    typed = ["interact", "for i in (1,):", "    size * 6", "", "1 / 0", leave, "p size + 1000", "c"]
    cell = notebook.run("%%rank 1\ndef f(size): breakpoint()\nf(7)\nprint('went on')", answers=typed)
    assert cell.prompts[1:3] + cell.prompts[-2:] == ["[1] >>> ", "[1] ... ", "(rank 1) pdb> ", "(rank 1) pdb> "]
    assert all(word in cell.text for word in ("42", "ZeroDivisionError", "1007", "went on")), cell.text


def test_the_stop_button_ends_interact(notebook):
    cell = notebook.attempt("%%rank 1\nbreakpoint()", answers=["interact"], stop_when=lambda c: len(c.prompts) == 2)
    assert cell.report["kind"] == "interrupted" and len(cell.prompts) == 2
    notebook.run("%sync")


def test_exit_with_brackets_quits_on_every_stopped_rank(notebook):
    cell = notebook.submit("%%distributed\nbreakpoint()", allow_stdin=True)
    notebook.until(lambda: cell.prompts and cell.reports and {r["state"] for r in cell.report["ranks"]} == {"debugger"})
    notebook.client.input("exit()")
    assert len(notebook.finish(cell).prompts) == 1 and "the debugger was quit" in cell.text


def test_input(notebook):
    cell = notebook.run("%%rank 1\nprint(input('Name? ').upper())", answers=["ada"])
    assert (cell.prompts, "ADA" in cell.text) == (["[1] Name? "], True)


def test_the_stop_button_ends_a_prompt(notebook):
    cell = notebook.attempt(
        "%%distributed\nif rank: breakpoint()\ndist.barrier()", answers=[], stop_when=lambda c: c.prompts
    )
    assert cell.report["kind"] == "interrupted"
    notebook.run("%sync")


@pytest.mark.parametrize("call", ["breakpoint()", "input()"])
def test_without_an_input_box_it_is_a_clear_error(notebook, call):
    cell = notebook.attempt(f"%%distributed\nif rank: {call}\ndist.barrier()")
    assert (cell.report["blame"], "needs a front end" in cell.text) == ([1], True)


def test_a_background_cell_asks_once_it_is_waited_for(notebook):
    notebook.run("%%rank 0 --background\nword = input()")
    notebook.run("%dist_wait\n%dist_pull word -r 0\nassert word == 'late'", answers=["late"])


def test_an_assignment_at_a_breakpoint_is_kept(notebook):
    code = "%%rank 0\ndef f():\n    a = 1\n    breakpoint()\n    return a * 111\nf()"
    assert "666" in notebook.run(code, answers=["!a = 6", "c"]).text
    assert "777" in notebook.run(code, answers=["!a = 7", "where", "up", "down", "c"]).text


def test_next_at_the_top_level_goes_to_the_cells_next_line(notebook):
    cell = notebook.run("%%rank 0\nbreakpoint()\nfirst = 1\nsecond = 2", answers=["n", "n", "n"])
    assert "-> second = 2" in cell.text
    assert ".py" not in cell.text


def test_after_check_it_opens_at_the_origin(notebook):
    notebook.attempt(
        "%%distributed --check\n"
        "class Root(torch.nn.Module):\n    def forward(self, x): return x.sqrt()\n"
        "def predict(word):\n    return Root()(torch.full([1], 7.0 - 1241 * rank, requires_grad=True))\n"
        "loss = predict('inside').sum()\nloss.backward()\ndist.barrier()"
    )
    cell = notebook.run("%dist_debug", answers=["p word.upper(), module, module_args[0].item()", "q"])
    assert cell.prompts[0] == "(rank 1) pdb> " and "('INSIDE', Root(), -1234.0)" in cell.text


def test_a_failure_stays_for_the_debugger_whatever_else_fails(notebook):
    notebook.attempt("%%distributed\ndef f(word):\n    1 / rank\nf('kept')")
    notebook.attempt("%dist_diff mistyped")
    notebook.attempt("%dist_debug", answers=[], stop_when=lambda cell: cell.prompts)
    assert "KEPT" in notebook.run("%dist_debug", answers=["p word.upper()", "q"]).text
