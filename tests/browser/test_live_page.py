"""The page stays truthful through reloads, second runs, long output and the loss of its kernel."""

import re

from playwright.sync_api import expect

from support import wait_until

MISSED = "This page has not shown how an earlier cell ended"
FAILS = "%%distributed --background\nwait_for('{0}')\nif rank == 1: raise ValueError('{0}')"


def view(cell):
    return cell.locator(".nbdist:visible")


def output(cell):
    return cell.locator(".jp-OutputArea").first


def live_board(cell):
    return cell.locator(".nbd-live:visible:has(button[data-rank])")


def button(cell, name):
    return cell.get_by_role("button", name=name, exact=True)


def answer(cell, text):
    box = cell.locator(".jp-Stdin-input:not([data-answered])")
    box.fill(text)
    box.evaluate("box => { box.dataset.answered = true; box.focus(); }")
    cell.page.keyboard.press("Enter")


def fail(lab, name, cell):
    (lab.folder / name).touch()
    expect(view(cell)).to_contain_text(f"ValueError: {name}")
    expect(cell.locator(".nbd-live")).to_have_count(0)


def test_bars_and_board_stand_below_what_a_loop_prints(lab):
    cell = lab.start(
        "%%distributed\nfrom tqdm.auto import tqdm\nfor n in tqdm(range(2), f'bar {rank}'):\n"
        "    wait_for(f'line{n}'); print('printed', n)"
    )
    expect(live_board(cell)).to_be_visible()
    (lab.folder / "line0").touch()
    line, bars = output(cell).get_by_text("printed 0").last, cell.locator(".nbd-bars")
    expect(bars).to_contain_text("[2] bar 2:")
    expect(line).to_be_visible()
    lab.page.wait_for_function(
        """cell => {
            const top = (selector) => cell.querySelector(selector).getBoundingClientRect().top;
            return top('[data-mime-type$=stdout]') < top('.nbd-bars') && top('.nbd-bars') < top('button[data-rank]');
        }""",
        arg=cell.element_handle(),
    )
    (lab.folder / "line1").touch()
    expect(output(lab.finish(cell))).to_contain_text(re.compile(r"\[2\] bar 2: 100%\|█+\| 2/2"))


def test_a_report_is_not_among_the_outputs_that_jupyterlab_hides(lab):
    cell = lab.start(
        "%%rank 0\nfor n in range(60): display(n)\nprint('a bar', end='', flush=True)\nwait_for('many')\n1 / 0"
    )
    expect(output(cell)).to_contain_text("Show more outputs")
    expect(live_board(cell)).to_be_visible()
    expect(cell.locator(".nbd-bars")).to_contain_text("a bar")
    (lab.folder / "many").touch()
    expect(view(lab.finish(cell))).to_contain_text("ZeroDivisionError")
    lab.command("notebook:clear-cell-output")


def test_a_cell_that_alternates_a_bar_and_a_print_hides_nothing(lab):
    cell = lab.run(
        "%%rank 0\nimport sys\nfor n in range(40):\n"
        "    print('bar', file=sys.stderr); time.sleep(0.03); print('epoch', n); time.sleep(0.03)"
    )
    expect(output(cell)).to_contain_text("epoch 39")
    lab.command("notebook:clear-cell-output")


def test_a_board_that_loads_slowly_as_in_a_busy_tab_gets_its_buttons(lab):
    lab.page.evaluate(  # anywidget makes a URL of the widget's script, and then allows it 2 s to load
        """() => {
            const usual = URL.createObjectURL;
            URL.createObjectURL = (script) => {
                URL.createObjectURL = usual;
                const delay = "await new Promise((go) => setTimeout(go, 2200)); window.hasLoadedLate = true;";
                return usual(new Blob([delay, script], {type: script.type}));
            };
        }"""
    )
    cell = lab.run("%%distributed --background\nwait_for('never')")
    lab.page.wait_for_function("window.hasLoadedLate")
    expect(view(cell)).to_contain_text("are running")
    button(cell, "Stop").click()
    expect(view(cell)).to_contain_text("You stopped the cell")


def test_a_cell_that_succeeds_during_a_reload_is_shown_by_the_next_one(lab):
    first = lab.start("%%distributed\nwait_for('succeed')\nprint('accuracy', 91 + rank)")
    expect(live_board(first)).to_be_visible()
    lab.reload()
    following = lab.start("%%rank 0\n'went on'")
    (lab.folder / "succeed").touch()
    expect(output(lab.finish(following))).to_contain_text(
        re.compile(rf"{MISSED}.*wait_for\('succeed'\).*accuracy 93.*Ranks 0-2 finished.*went on", re.S)
    )


def test_what_the_cells_behind_a_reload_said_is_shown_and_their_error_holds_back_one_cell(lab):
    first = lab.start("%%distributed\nwait_for('queue')")
    lab.start("%dist_diff rank")
    lab.start("open('last in the queue', 'w').close()\n%dist_push no_such_name")
    expect(live_board(first)).to_be_visible()
    lab.reload()
    (lab.folder / "queue").touch()
    wait_until((lab.folder / "last in the queue").exists)
    lab.reload()  # which waits for the kernel, so that the error does not drop the next cell too
    held = lab.run("1")
    expect(output(held)).to_contain_text(re.compile("rank differs.*UsageError: .*no_such_name.*queued behind", re.S))
    expect(output(lab.run("%%rank 0\n'went on'"))).to_contain_text("this cell was not run")
    expect(output(lab.run("%%rank 0\n'went on'"))).to_have_text("[0] 'went on'")


def test_a_background_cell_that_is_run_again_keeps_its_board_and_its_fault_is_shown_once(lab):
    cell = lab.run(FAILS.format("again"))
    expect(live_board(cell)).to_be_visible()
    lab.run_again(cell)
    expect(output(cell)).to_contain_text("UsageError")
    expect(live_board(cell)).to_be_visible()
    fail(lab, "again", cell)
    expect(output(lab.run("%%rank 0\n'went on'"))).to_have_text("[0] 'went on'")


def test_after_a_reload_the_board_comes_back_and_a_missed_fault_holds_back_one_cell(lab):
    first = lab.run(FAILS.format("reloaded"))
    expect(live_board(first)).to_be_visible()
    lab.reload()
    status = lab.run("%dist_status")
    expect(live_board(status)).to_be_visible()
    lab.reload()
    expect(live_board(status)).to_be_visible()
    (lab.folder / "reloaded").touch()
    expect(status.locator(".nbd-tone-fault:visible:not(.nbd-live)")).to_contain_text("ValueError: reloaded")

    held = lab.run("%%rank 0\n'went on'")
    expect(output(held)).to_contain_text(re.compile(f"{MISSED}.*ValueError: reloaded.*this cell was not run", re.S))
    lab.run_again(held)
    expect(output(held)).to_contain_text(re.compile(r"ValueError: reloaded.*\[0\] 'went on'", re.S))
    expect(output(lab.run("%%rank 0\n'went on'"))).to_have_text("[0] 'went on'")


def test_a_success_and_a_fault_that_were_seen_are_not_shown_again_after_a_reload(lab):
    lab.page.evaluate(
        """window.answers = 0;
        window.jupyterapp.shell.currentWidget.sessionContext.session.kernel.anyMessage.connect((_, {msg}) => {
            window.answers += msg.content.data?.content?.isHere ?? 0;
        })"""
    )
    slow = lab.start("%%rank 1\nwait_for('seen')")
    expect(live_board(slow)).to_be_visible()
    lab.start("%%rank 1\n1 / 0")
    (lab.folder / "seen").touch()
    lab.page.wait_for_function("window.answers >= 2")
    lab.reload()
    expect(output(lab.run("%%rank 0\n'went on'"))).to_have_text("[0] 'went on'")


def test_a_prompt_of_a_background_cell_is_answered_under_dist_wait(lab):
    cell = lab.run("%%rank 0 --background\nanswer = 6 * 7\nbreakpoint()\npass")
    expect(live_board(cell)).to_contain_text(re.compile("In the debugger.*run %dist_wait", re.S))
    waiting = lab.start("%dist_wait")
    answer(waiting, "answer + 1000")
    expect(output(waiting)).to_contain_text("[0] 1042")
    expect(live_board(waiting)).to_contain_text("Rank 0 is in the debugger")
    answer(waiting, "c")
    lab.finish(waiting)
    expect(output(cell)).not_to_contain_text("1042")


def test_the_buttons_work_from_the_keyboard_and_the_curves_stay(lab):
    cell = lab.run(
        "%%distributed --background --watch loss\nfrom tqdm.auto import tqdm\n"
        "weight = torch.ones(1, requires_grad=True)\n"
        "optimizer = torch.optim.SGD([weight], lr=0.01)\nfor _ in tqdm(range(10**6)):\n"
        "    loss = weight.square().sum() + rank; loss.backward(); optimizer.step(); dist.barrier(); time.sleep(0.02)"
    )
    expect(live_board(cell)).to_contain_text("steps/s")
    expect(live_board(cell).get_by_role("img", name="loss by step")).to_be_visible()
    button(cell, "Pause").press("Enter")
    expect(live_board(cell).locator(".nbd-badge")).to_have_text("Paused")
    expect(button(cell, "Resume")).to_be_focused()

    busy = lab.start("import os, time\nwhile not os.path.exists('free'): time.sleep(0.01)")
    expect(button(cell, "Resume")).to_be_disabled()
    expect(live_board(cell)).to_contain_text("The kernel is busy")
    (lab.folder / "free").touch()
    lab.finish(busy)
    button(cell, "Resume").click()
    expect(live_board(cell)).to_contain_text("are running")
    expect(cell.locator("[data-mime-type$=stdout]")).to_have_count(0)  # the pause has left no frozen bar

    button(cell, "Stop").click()
    expect(cell.locator(".nbd-live")).to_have_count(0)
    expect(view(cell)).to_contain_text("You stopped the cell")
    expect(view(cell).get_by_role("img", name="loss by step")).to_be_visible()


def test_a_board_without_its_kernel_says_so(lab):
    cell = lab.run(
        "%%distributed --background\nfrom tqdm.auto import tqdm\n"
        "for n in tqdm(range(2), mininterval=0): n and wait_for('never')"
    )
    expect(cell.locator(".nbd-bars")).to_contain_text("1/2")
    expect(live_board(cell)).to_be_visible()
    expect(live_board(cell).locator(".nbd-stale")).to_be_hidden()
    lab.reopen_without_kernel()
    expect(view(cell).get_by_text("Out of date")).to_be_visible()
    assert "widget" not in lab.page.locator(".jp-Notebook").inner_text()
    expect(cell.locator(".nbd-bars")).to_contain_text("1/2")
