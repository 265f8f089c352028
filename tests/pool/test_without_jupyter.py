"""Terminal IPython, plain Python, and the listener by itself."""

import os
import re
import sys
import threading

import pexpect

from nbdist._protocol.hosts import Notice, Published, Text
from nbdist._protocol.report import Report
from nbdist._views import close_views, new_listener
from support import PATIENCE, simulated, wait_until


def test_terminal_ipython_shows_merged_lines_a_live_wait_and_the_report(tmp_path):
    environment = {**os.environ, "IPYTHONDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "TERM": "xterm"}
    arguments = ["-m", "IPython", "--simple-prompt", "--no-banner", "--colors=nocolor", "--ext=nbdist"]
    options = {"cwd": tmp_path, "env": environment, "encoding": "utf-8", "echo": False}
    with pexpect.spawn(sys.executable, arguments, PATIENCE, **options) as terminal:

        def run(code):
            terminal.expect(r"In \[\d+\]")
            terminal.sendline(f"get_ipython().run_cell_magic('distributed', '', {code!r})")

        run("dist.barrier(); world_size * 21")
        terminal.expect_exact("[0-1] 42")
        run("import time\nwhile rank: time.sleep(0.01)\ndist.barrier()")
        terminal.expect("Rank 0 has waited .* for rank 1")
        terminal.sendintr()
        terminal.expect(r"\x1b\[\d+A\r\x1b\[J")  # the live lines are taken back
        terminal.expect_exact("Interrupted: you stopped the cell")
        run("if rank: dist.barrier()")
        terminal.expect(r"rank 1 +waiting +barrier #1")
        terminal.sendline("exit")
        terminal.expect(pexpect.EOF)


def test_plain_python_gets_labelled_text_and_each_notice_once(capsys):
    listener = new_listener()
    listener.begin([0, 1])
    for rank in (0, 1):
        listener.output(Notice(rank, "careful"))
    listener.output(Text(1, "stderr", "\r1/2\r2/2"))
    listener.output(Published(0, "display_data", {"data": {"text/plain": "<Figure>", "image/png": "AAAA"}}))
    listener.finish(Report("error", [1], "the exception says this"))
    assert not listener.shows_faults
    assert capsys.readouterr() == ("careful\n[0] <Figure>\n", "[1] 2/2\n")


def test_a_healthy_report_shows_only_for_its_notes(capsys):
    new_listener().finish(Report("ok", [], "all is well."))
    new_listener().finish(Report("ok", [], "it ended.", pool=["An operation is unmatched."]))
    assert capsys.readouterr().out == "It ended.\n\nAn operation is unmatched.\n"


def test_progress_shows_only_for_slow_work_and_then_vanishes(new_notebook):
    start = "from nbdist._views import new_listener\nimport os, time\nlistener = new_listener(True)\n"
    quick = start + "listener.progress('Working…'); listener.progress(''); listener.finish(None)"
    assert new_notebook.run(quick).outputs == []
    cell = new_notebook.run(start + "listener.progress('Working…')")
    new_notebook.until(lambda: cell.text == "Working…\n")
    new_notebook.run("listener.finish(None)")
    assert cell.text == ""


def test_importing_the_views_is_light(new_notebook):
    code = "import sys, nbdist._views\nprint(*sorted({'anywidget', 'ipywidgets', 'torch'} & set(sys.modules)))"
    assert re.fullmatch(r"\s*", new_notebook.run(code).text)


def test_closing_the_views_ends_their_thread(capsys):
    listener = new_listener()
    listener.note("hello")
    listener.finish(None)
    close_views()
    wait_until(lambda: all(thread.name != "nbdist-views" for thread in threading.enumerate()))
    assert capsys.readouterr().out == "hello\n"


def test_curves_stay_when_a_cell_ends_well_or_with_its_pool(capsys):
    curves = simulated.curves(1)
    new_listener().finish(Report("ok", [], "it ended.", curves=curves))
    listener = new_listener()
    listener.update(simulated.running(["running"], curves=curves))
    listener.finish(None)
    assert capsys.readouterr().out.count("loss, by step:") == 2
