"""What a front end receives from real ranks."""

import re

from support.notebook import REPORT

WAIT_FOR = """%%distributed
import os, time
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
WIDGET = "application/vnd.jupyter.widget-view+json"


def printed(cell, rank):
    """One rank's lines, whether or not a busy machine let them merge."""
    labelled = re.findall(r"^\[([\d-]+)\] (.*)$", cell.text, re.MULTILINE)
    return [text for ranks, text in labelled if str(rank) in ranks]


def bundles(cell):
    return [output["data"] for output in cell.outputs if "data" in output]


def test_alike_lines_merge(notebook):
    cell = notebook.run("%%distributed\nfor step in range(20):\n    dist.barrier(); print('step', step)\nprint(rank)")
    assert "[0-1] step" in cell.text
    for rank in (0, 1):
        assert printed(cell, rank) == [*(f"step {step}" for step in range(20)), str(rank)]


def test_results_merge_or_show_per_rank(notebook):
    assert notebook.run("%%distributed\ndist.barrier()\nworld_size").text == "[0-1] 2\n"
    assert notebook.run("%%distributed\ndist.barrier()\ntorch.eye(2)[: rank + 1]").text == (
        "[0] tensor([[1., 0.]])\n[1] tensor([[1., 0.],\n            [0., 1.]])\n"
    )


def test_a_line_of_one_rank_shows_while_the_cell_runs(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.submit("%%distributed\nif rank: print('early')\nwait_for('seen')")
    notebook.until(lambda: "[1] early" in cell.text)
    (notebook.folder / "seen").touch()
    assert notebook.finish(cell).status == "ok"


def test_lines_written_in_pieces_are_not_torn(notebook):
    code = "%%distributed\nfor piece in 'abc':\n    print(piece * (rank + 1), end='', flush=True); dist.barrier()"
    assert sorted(notebook.run(code).text.splitlines()) == ["[0] abc", "[1] aabbcc"]


def test_show_limits_the_output_but_not_the_errors(notebook):
    cell = notebook.attempt("%%distributed --show 0\nprint('from', rank); display(rank + 70)\nassert rank == 0, 'loud'")
    assert printed(cell, 0) == ["from 0", "70"] and printed(cell, 1) == []
    assert cell.report["blame"] == [1] and "AssertionError: loud" in cell.text


def test_figures_tables_and_html_arrive_from_any_rank(notebook):
    cell = notebook.run(
        "%%rank 1\n%matplotlib inline\nimport matplotlib.pyplot as plt, pandas\nfrom IPython.display import HTML\n"
        "display(pandas.DataFrame({'loss': [1]}), HTML('<b>bold</b>'))\nplt.plot([1, 2]);"
    )
    table, html, figure = (data for data in bundles(cell) if data["text/plain"] and REPORT not in data)
    assert "<table" in table["text/html"] and html["text/html"] == "<b>bold</b>" and figure["image/png"]


def test_each_rank_updates_its_own_display(notebook):
    cell = notebook.run(
        "%%distributed\nshown = display(0, display_id='same')\nfor n in range(500): shown.update(n + rank)"
    )
    assert printed(cell, 0) == ["499"] and printed(cell, 1) == ["500"]


def test_a_rank_clears_only_its_own_output(notebook):
    notebook.run(WAIT_FOR + "from IPython.display import clear_output")
    cell = notebook.submit(
        "%%distributed\nprint('first of', rank); wait_for('both')\n"
        "for step in range(5 * rank):\n    clear_output(wait=True); print('step', step)"
    )
    notebook.until(lambda: cell.text.count("first of") == 2)
    (notebook.folder / "both").touch()
    assert notebook.finish(cell).text == "[0] first of 0\n[1] step 4\n"


def test_text_tqdm_is_one_updating_bar_per_rank(notebook):
    notebook.run(WAIT_FOR + "from tqdm import tqdm")
    cell = notebook.submit(
        "%%distributed\nfor n in tqdm(range(300), f'r{rank}', mininterval=0, miniters=1):\n"
        "    if n == 150: wait_for('halfway')"
    )
    notebook.until(lambda: cell.text.count("150/300") == 2)
    assert not [output for output in cell.outputs if output["output_type"] == "stream"]
    (notebook.folder / "halfway").touch()
    lines = notebook.finish(cell).text.splitlines()
    assert len(lines) == 2 and all("300/300" in line for line in lines)


def test_a_hundred_megabytes_leave_a_head_and_a_tail(notebook):
    before = notebook.process.memory_info().rss
    cell = notebook.run(
        "%%rank 0\nprint('head')\nfor _ in range(1000): print(('x' * 99 + '\\n') * 1000)\nprint('tail')"
    )
    assert cell.text.startswith("[0] head\n") and cell.text.endswith("[0] tail\n") and len(cell.text) < 10_000_000
    log = re.search(r"characters were cut. The full log is in (\S+),", cell.text)[1]
    with open(log, "rb") as file:
        assert file.seek(0, 2) > 100_000_000
    assert notebook.process.memory_info().rss - before < 60_000_000


def test_a_huge_result_is_cut(notebook):
    cell = notebook.run("%%rank 0\n'x' * 5_000_000")
    assert "characters were cut" in cell.text and len(cell.text) < 200_000


def test_bytes_that_are_not_text_are_replaced(notebook):
    assert notebook.run("%%rank 0\nimport os\nos.write(1, b'a\\xff\\xfeb\\n');").text == "[0] a\ufffd\ufffdb\n"


def test_what_a_thread_prints_later_reaches_the_latest_cell(notebook):
    notebook.run(WAIT_FOR + "import threading")
    thread = "%%rank 1\nthreading.Thread(target=lambda: (wait_for('{0}'), print('{0}')), daemon=True).start()"
    own = notebook.run(thread.format("late"))
    (notebook.folder / "late").touch()
    notebook.until(lambda: own.text == "[1] late\n")
    notebook.run(thread.format("later"))
    other = notebook.run("pass")
    (notebook.folder / "later").touch()
    notebook.until(lambda: other.text == "[1] later\n")


def test_a_background_cell_keeps_its_own_output(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.run("%%rank 0 --background\nwait_for('go'); print('done')")
    other = notebook.run("open('go', 'w').close()\n%dist_wait")
    assert (cell.text, other.text) == ("[0] done\n", "")


def test_capture_takes_text_and_displays(notebook):
    assert notebook.run("%%capture taken\n%%rank 1\nprint('said')\n41 + rank").text == ""
    assert notebook.run("print(taken.stdout, taken.outputs[0].data['text/plain'])").text == "[1] said\n [1] 42\n"


def test_a_quick_healthy_cell_shows_nothing_of_its_own(notebook):
    # A busy machine can make any one cell slow enough for a board.
    assert any(notebook.run("%%distributed\npass").outputs == [] for _ in range(5))


def test_a_slow_cell_reports_live_and_leaves_no_clutter(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.submit("%%distributed\nif rank: wait_for('enough')\ndist.barrier()")
    notebook.until(lambda: cell.reports and cell.report["kind"] == "waiting")
    assert cell.report["blame"] == [1] and "for rank 1" in bundles(cell)[0]["text/html"]
    (notebook.folder / "enough").touch()
    assert notebook.finish(cell).text == "" and cell.report["kind"] == "ok"
    assert [data["text/html"] for data in bundles(cell)] == [""]


def test_a_fault_is_shown_once_below_the_output(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.submit("%%rank 0\nwait_for('fail'); print('last words'); 1 / 0")
    notebook.until(lambda: cell.reports)
    (notebook.folder / "fail").touch()
    *_, words, report, error = notebook.finish(cell).outputs
    assert words["text"] == "[0] last words\n" and len(error["traceback"]) == 1
    assert set(report["data"]) == {"text/plain", "text/html", REPORT}
    assert [data[REPORT]["kind"] for data in bundles(cell) if REPORT in data] == ["error"]


def test_the_widget_is_used_as_configured_and_closed_afterwards(notebook):
    notebook.run(WAIT_FOR)
    for mode, attended, expected in (("never", True, 0), ("always", False, 1), ("auto", False, 0), ("auto", True, 1)):
        notebook.run(f"%config NBDist.widgets = '{mode}'")
        cell = notebook.submit(f"%%distributed\nwait_for('{mode}{attended}')", allow_stdin=attended)
        notebook.until(lambda cell=cell: cell.reports)
        (notebook.folder / f"{mode}{attended}").touch()
        notebook.finish(cell)
        contents = [message["content"] for message in cell.messages]
        boards = [content["data"][WIDGET]["model_id"] for content in contents if WIDGET in content.get("data", ())]
        closed = [message["content"]["comm_id"] for message in cell.messages if message["msg_type"] == "comm_close"]
        assert len(boards) == expected and set(boards) <= set(closed)
        assert not any(WIDGET in data for data in bundles(cell))


def test_notebook_tqdm_leaves_a_line_for_each_bar_that_stays_and_no_flood(notebook):
    cell = notebook.run(
        "%%distributed\nfrom tqdm.notebook import tqdm\nfor _ in tqdm(range(3), '<outer>'):\n"
        "    for _ in tqdm(range(100), leave=False, mininterval=0, miniters=1): pass"
    )
    for rank in (0, 1):
        (line,) = printed(cell, rank)
        assert re.fullmatch(r"<outer>: 100%\|█+\| 3/3 \[.*\]", line)
    assert len(cell.text.splitlines()) <= 2 and not any(WIDGET in data for data in bundles(cell))
    assert sum("comm_id" in message["content"] for message in cell.messages) < 1800  # what the ranks sent


def test_a_widget_that_is_no_bar_stays_a_widget(notebook):
    cell = notebook.run("%%rank 0\nfrom ipywidgets import *\nHBox([HTML('a'), FloatProgress(), HTML('b')])")
    assert sum(WIDGET in data for data in bundles(cell)) == 1


def test_a_wait_moves_the_board_below_the_output_on_any_front_end(notebook):
    notebook.run(WAIT_FOR)
    cell = notebook.submit(
        "%%distributed\nwait_for('speak'); print('said'); dist.barrier()\nif rank: wait_for('moved')\ndist.barrier()"
    )
    notebook.until(lambda: cell.reports)
    (notebook.folder / "speak").touch()
    notebook.until(lambda: "said" in cell.text and cell.outputs[-1].get("data", {}).get(REPORT, {}).get("blame"))
    (notebook.folder / "moved").touch()
    notebook.finish(cell)


def test_a_fault_is_shown_again_only_to_a_page_that_was_reloaded(notebook):
    notebook.attempt("%%rank 1\n1 / 0")
    assert notebook.run("%%rank 1\n'on'").text == "[1] 'on'\n"
    notebook.attempt("%%rank 1\n1 / 0")
    notebook.client.session.session += "-reloaded"
    assert "ZeroDivisionError" in notebook.run("%dist_status").text
    assert notebook.run("%%rank 1\n'on'").text == "[1] 'on'\n"


def test_a_rank_that_dies_inside_an_output_widget_does_not_silence_its_successor(notebook):
    notebook.attempt("%%rank 1\nimport ipywidgets, os\nwith ipywidgets.Output(): os._exit(1)")
    assert "[1] heard" in notebook.run("%%rank 1\nprint('heard')").text


def test_reports_keep_their_html_when_a_logger_has_wrapped_stdout(notebook):
    cell = notebook.attempt(
        "import contextlib, io\nwith contextlib.redirect_stdout(io.StringIO()) as log:\n"
        "    get_ipython().run_cell_magic('rank', '0', 'print(7); 1 / 0')"
    )
    assert "ZeroDivisionError" in bundles(cell)[-1]["text/html"]
    assert notebook.run("print(log.getvalue(), end='')").text == "[0] 7\n"


def test_a_reloaded_page_learns_how_the_cells_of_its_predecessor_ended(notebook):
    notebook.run(WAIT_FOR)
    slow = notebook.submit("%%rank 0\nwait_for('reloaded')\nfor n in range(100): print('line', n)")
    queued = notebook.submit("%%rank 0\n6 * 7")
    notebook.until(lambda: slow.reports)
    notebook.client.session.session += "-reloaded"
    status = notebook.submit("%dist_status")
    (notebook.folder / "reloaded").touch()
    notebook.finish(queued)
    text = notebook.finish(status).text
    assert re.search(
        r"wait_for\('reloaded'\)\n.*line 99\nRank 0 finished.*6 \* 7\n\[0\] 42\nRank 0 finished", text, re.S
    )
    assert re.search(r"Its last cell, In\[\d+\], finished", text)
    assert notebook.run("%%rank 1\n'on'").text == "[1] 'on'\n"


def test_the_bar_of_a_failed_cell_stays_out_of_later_cells(notebook):
    failed = notebook.attempt("%%rank 0\nfrom tqdm.notebook import tqdm\nbar = tqdm(total=77); bar.update(); 1 / 0")
    assert "/77" in failed.text
    assert notebook.run("%%rank 0\ntqdm.write('said'); bar.close()").text == "[0] said\n"


def test_tables_and_bars_take_few_outputs_and_the_report_is_among_the_first_fifty(notebook):
    table = "display(HTML(f'<b>{rank}</b>'))"
    cell = notebook.run(f"%%distributed\nfrom IPython.display import HTML, clear_output\nfor n in range(10): {table}")
    assert not [output for output in cell.outputs if output["output_type"] == "stream"]
    assert sum("[1]</pre><b>1</b>" in data["text/html"] for data in bundles(cell)) == 10
    for before in ("", "for n in range(45): display(n)\nclear_output(wait=True)\n"):
        cell = notebook.attempt(f"%%rank 0\n{before}for n in range(60): display(n)\n1 / 0")
        assert any("ZeroDivisionError" in output["data"]["text/plain"] for output in cell.outputs[:50])
