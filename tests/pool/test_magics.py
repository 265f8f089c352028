"""The magics, through a real kernel."""

import pytest

from support import PATIENCE, is_running, wait_until

GATED = (
    "import os, time\nwhile rank == 1 and not os.path.exists({!r}): time.sleep(0.01)\ndist.barrier()\nprint('through')"
)


def test_loading_starts_nothing_and_unloading_leaves_nothing(new_notebook):
    notebook = new_notebook
    notebook.run(
        "import sys, threading\nip = get_ipython()\n"
        "def state(): return (len(ip.input_transformers_cleanup), 'nbdist' in repr(ip.configurables),\n"
        "    'do_complete' in vars(ip.kernel),\n"
        "    {k: len(v) for k, v in ip.events.callbacks.items() if 'run_cell' in k},\n"
        "    [m for m in ip.magics_manager.magics['line'] if 'dist' in m])\n"
        "%load_ext nbdist\n%unload_ext nbdist\nbefore = state()\nassert before[-1] == []\n"
        "%load_ext nbdist\nimport nbdist\nassert 'torch' not in sys.modules and nbdist.current() is None"
    )
    assert notebook.descendants() == []
    notebook.run("%config NBDist.num_processes = 3\n%config NBDist.env = {'CUDA_VISIBLE_DEVICES': ''}")
    assert "[0-2] 3" in notebook.run("%%distributed\nprint(world_size)").text
    notebook.run("assert nbdist.current().world_size == 3 and 'torch' not in sys.modules")
    processes = notebook.descendants()
    notebook.run("%unload_ext nbdist\nassert state() == before, state()")
    assert not any(map(is_running, processes))
    wait_until(lambda: "nbdist" not in notebook.run("print(threading.enumerate())").text)


def test_the_pools_life(new_notebook):
    notebook = new_notebook
    start = "%dist_init --env CUDA_VISIBLE_DEVICES= --env 'WORD=a b' -n "
    notebook.run(
        "import torch\ntorch.ones(99, 99) @ torch.ones(99, 99)\nrank = 'mine'\n%load_ext nbdist\n" + start + "2"
    )
    notebook.run("%%distributed\nimport os\nx = os.environ['WORD']")
    assert "Keeping" in notebook.run(start + "2  # don't restart").text
    notebook.run("%sync\n%dist_restart 1\n%dist_pull x -r 0\nassert (x, rank) == ('a b', 'mine')")
    assert "rank 1" in notebook.attempt("%dist_pull x").text
    notebook.run("%dist_reset")
    assert "ranks 0-1" in notebook.attempt("%dist_pull x").text
    old = notebook.descendants()
    assert "Started 1 rank" in notebook.run(start + "1").text
    assert not any(map(is_running, old))
    notebook.run("%dist_shutdown")
    assert notebook.descendants() == []
    assert "%dist_init" in notebook.attempt("%sync").text


@pytest.mark.parametrize("header", ["%%rank 0, 1", "%%rank [0,1]", "%%rank[0-1]", "# note\n\n%%distributed -r 0-1"])
def test_spellings_of_ranks(notebook, header):
    assert "[0-1] here" in notebook.run(f"{header}\nprint('here')").text


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%rank one\n1", "cannot read"),
        ("%%distributed --show 5\n1", "no rank 5"),
        ("%%distributed --timeout -1\n1", "positive"),
        ("%%distributed --what\n1", "--what"),
        ("%dist_push no_such_name", "no_such_name"),
        ("%dist_pull x.y", "x.y"),
        ("%dist_restart '1", "quotation"),
    ],
)
def test_bad_input_is_one_line_and_loses_nothing(notebook, cell, message):
    notebook.run("%%distributed\nkept = 1")
    result = notebook.attempt(cell)
    assert result.status == "error"
    assert message in result.text
    assert len(result.text.strip().splitlines()) == 1
    notebook.run("%%distributed\nkept")


def test_help_lists_options_and_an_example(notebook):
    text = notebook.run("print(get_ipython().find_line_magic('dist_init').__doc__)").text
    assert "--start-timeout" in text
    assert "%dist_init -n 4" in text


def test_pasted_start_up_code_gets_one_notice(notebook):
    (line,) = notebook.run("%%distributed\ndist.init_process_group('nccl')").text.strip().splitlines()
    assert "joined the pool's own group" in line
    assert "gloo serves" in line


def test_a_traceback_names_the_notebooks_cell_and_line(notebook):
    cell = notebook.attempt("# a comment\n%%distributed\n\nx = 1\nassert rank == 0")
    number = next(m["content"]["execution_count"] for m in cell.messages if m["msg_type"] == "execute_input")
    assert (cell.status, cell.report["kind"], cell.report["blame"]) == ("error", "error", [1])
    assert f"In[{number}], line 5" in cell.text


def test_a_slow_rank_is_shown_with_its_stack_until_the_stop_button(notebook):
    cell = notebook.attempt(
        f"%%distributed\n{GATED.format('never')}",
        stop_when=lambda cell: cell.reports and cell.report["kind"] == "waiting",
    )
    waiting = next(report for report in cell.reports if report["kind"] == "waiting")
    assert (waiting["blame"], waiting["rows"][1]["stack"][0]["line"]) == ([1], 3)
    assert (cell.status, cell.report["kind"], cell.report["blame"]) == ("error", "interrupted", [1])
    notebook.run("%sync")


def test_a_background_cell_keeps_its_own_output(notebook):
    cell = notebook.run(f"%%distributed --background\n{GATED.format('gate')}\nassert rank == 0")
    wait_until(lambda: "waiting" in notebook.run("%dist_status").text)
    assert "dist.barrier()" in notebook.run("%dist_stacks").text
    assert "%dist_wait" in notebook.attempt("%%distributed\n1").text
    (notebook.folder / "gate").touch()
    waited = notebook.attempt("%dist_wait")
    assert (waited.status, "AssertionError" in waited.text) == ("error", True)
    notebook.until(lambda: "through" in cell.text)
    notebook.run(f"%%distributed --background\n{GATED.format('never')}")
    assert "stopped" in notebook.run("%dist_interrupt").text
    notebook.run("%sync")


def test_name_errors_say_which_magic_moves_the_name(notebook):
    notebook.run("only_here = 1")
    assert "%dist_push only_here" in notebook.attempt("%%distributed\nonly_there = 2\nonly_here").text
    wait_until(lambda: "%dist_pull only_there" in notebook.attempt("only_there").text)


@pytest.fixture
def complete(notebook):
    def complete(code):
        reply = notebook.client.complete(code, reply=True, timeout=PATIENCE)["content"]
        return [code[: reply["cursor_start"]] + match for match in reply["matches"]]

    return complete


def test_completion_and_help_use_a_rank_and_never_wait_for_a_busy_one(notebook, complete):
    notebook.run("%%distributed\ndef remote_helper():\n    'Lives on the ranks.'")
    code = "%%distributed\nx = remote_he"
    wait_until(lambda: complete(code) == [f"{code}lper"])  # a rank that is slow to answer is not waited for
    wait_until(
        lambda: "Lives on the ranks" in str(notebook.client.inspect(f"{code}lper", reply=True, timeout=PATIENCE))
    )
    notebook.run("%%distributed\nnet = torch.nn.Module()\nnet.module = torch.nn.Sequential(torch.nn.Linear(1, 1))")
    for typed, rest in [("net.module.", "forward"), ("f(net.module[0].wei", "ght"), ("net.module[0].weight.sha", "pe")]:
        line = f"%%distributed\n{typed}"
        wait_until(lambda line=line, rest=rest: complete(line).count(line + rest) == 1)
    notebook.run("%%rank 1\nonly_on_one = 1")
    for header in ("%%rank 1", "%%distributed -r 1", "%%distributed --timeout 5 --ranks 1"):
        wait_until(lambda header=header: complete(f"{header}\nonly_on") == [f"{header}\nonly_on_one"])
    assert "Lives on the ranks" in notebook.run("%%rank 0\nremote_helper?").text
    notebook.run(f"%%distributed --background\n{GATED.format('never')}")
    assert f"{code}lper" not in complete(code)
    notebook.run("%dist_interrupt")


def test_a_magics_line_is_completed_with_the_ranks_names(notebook, complete):
    notebook.run("in_the_notebook = 1")
    notebook.run("%%distributed\nlayer = torch.nn.Linear(1, 1)\nif rank: last_stage = 1")
    for typed, rest in [
        ("%dist_pull ", "layer"),
        ("%dist_pull a b=last_st", "age"),
        ("x = 1\n%dist_diff layer.wei", "ght"),
        ("%dist_push --from-rank 1 last_st", "age"),
        ("%dist_push in_the_note", "book"),
        ("%%distributed --watch 'abs(last_st", "age"),
        ("%%dist_verify\nlayer.bi", "as"),
    ]:
        wait_until(lambda typed=typed, rest=rest: typed + rest in complete(typed))
    assert not {"%dist_pull in_the_notebook", "%dist_pull print", "%dist_pull In"} & set(complete("%dist_pull "))
    assert complete("%dist_pull -r 0 last_st") == []
    notebook.run("%%distributed --background\nimport time\ndef train(running_loss):\n    time.sleep(999)\ntrain(1)")
    wait_until(lambda: complete("%dist_peek running_l") == ["%dist_peek running_loss"])
    notebook.run("%dist_interrupt")


@pytest.mark.parametrize("mode", ["-e", "-d"])
def test_a_question_mark_lists_a_magics_options(notebook, mode):
    notebook.run(f"%dist_mode {mode}")
    for question, option in [
        ("%dist_pull?", "--ranks"),
        ("?%dist_peek", "--ranks"),
        ("dist_verify?", "--against STEP"),
        ("%dist_diff?", "EXPR"),
        ("%dist_show?", "EXPR"),
        ("%%distributed?", "--watch EXPR"),
        ("%%rank?", "--timeout SECONDS"),
        ("%%local?", "in the notebook"),
    ]:
        reply = notebook.client.execute(question, reply=True, timeout=PATIENCE)["content"]
        assert option in str(reply["payload"]), (question, reply)


def test_diff_and_peek_take_values_with_spaces_between_them(notebook):
    notebook.run("%%distributed\nfirst, second = {'a': rank}, 7")
    assert "first.a " in notebook.run("%dist_diff first second").text
    assert "[1] ({'a': 1}, 7)" in notebook.run("%dist_peek first second -r 1").text
    assert "leave -r out" in notebook.attempt("%dist_diff first -r 0,1").text


def test_show(notebook):
    notebook.run("%%distributed\nshown = {'a': torch.ones(3, 5)}")
    assert "[3, 5] float32" in notebook.run('%dist_show shown["a"]  # a comment').text
    assert "parameters" in notebook.run("%dist_show").text
    assert notebook.attempt("%dist_show absent").text.strip() == "UsageError: Ranks 0-1: `absent` is not defined."


def test_the_time_out_of_dist_init_applies_to_cells(notebook):
    start = "%dist_init -n 2 --env CUDA_VISIBLE_DEVICES="
    assert "positive" in notebook.attempt(f"{start} --timeout 0").text
    try:
        assert "Keeping" in notebook.run(f"{start} --timeout 0.2").text
        assert notebook.attempt(f"%%distributed\n{GATED.format('never')}").report["kind"] == "timeout"
    finally:
        notebook.run("%config NBDist.timeout = None")


def test_auto_mode(notebook):
    notebook.run("where = 'notebook'\n%dist_mode -e")
    try:
        notebook.run("where = f'on {rank}'")
        assert "on 1" in notebook.run("%%time\nprint(where)").text
        assert "line 2" in notebook.attempt("\nraise KeyError").text
        assert notebook.run("%%local\nprint(where)").text == "notebook\n"
        assert notebook.run("!echo once").text.strip() == "once"
        assert notebook.attempt("%%local\nraise KeyError").status == "error"
    finally:
        notebook.run("%dist_mode -d")
    assert notebook.run("print(where)").text == "notebook\n"


def test_the_ranks_import_from_the_notebooks_folder_and_follow_autoreload(notebook):
    module = notebook.folder / "my_layers.py"
    module.write_text("def size(): return 1\n")
    notebook.run("%load_ext autoreload\n%autoreload 2")
    notebook.run("%%distributed\nimport my_layers\nassert my_layers.size() == 1")
    module.write_text("def size(): return 200\n")
    notebook.run("%%distributed\nassert my_layers.size() == 200")
    notebook.run("%autoreload 0")


def test_a_notebook_written_for_nbdistributed(new_notebook):
    cells = [
        "%load_ext nbdist\n%config NBDist.auto = True\n%config NBDist.env = {'CUDA_VISIBLE_DEVICES': ''}",
        "%dist_init --num-processes 2 --master-addr localhost",
        "%dist_status",
        "t = torch.tensor([__rank__ + 1.0]).to(device)\ndist.all_reduce(t)\nassert t.item() == __world_size__ + 1",
        "%%rank[0]\nassert rank == 0 and gpu_id is None",
        "%%rank [0,1]\nt += 1",
        "%sync",
        "%dist_debug",
        "%dist_sync_ide\n%timeline_debug\n%timeline_save\n%timeline_clear",
        "%dist_mode --disable",
        "assert 't' not in globals()",
        "%dist_reset --nuclear",
        "%dist_shutdown",
    ]
    assert [cell for cell in cells if new_notebook.attempt(cell).status != "ok"] == []
