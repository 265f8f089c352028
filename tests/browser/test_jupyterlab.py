import re

import nbformat
import pytest
from playwright.sync_api import expect

from nbdist._protocol.report import Report
from nbdist._views.live import Live
from nbdist._views.report_html import report_html
from support import simulated

HOSTILE = "<script>window.ran = 1</script><img src=x onerror=window.ran=1> $a$"
HANG = "%%distributed\nif rank < 2: dist.barrier()"
COMMANDS = ["%dist_recover", "print('</script><img src=x onerror=window.ran=1> `$a$`')"]
FIELDS = {"summary": "rank 1 was killed by SIGKILL.", "pool": ["Rank 1 lacks `model`."], "commands": COMMANDS}
REPORT = f"from nbdist._protocol.report import Report\nreport = Report('died', [1], **{FIELDS!r})\n"
STATIC = "from nbdist._views.board import report_bundle\ndisplay(report_bundle(report), raw=True)"
LIVE = "from nbdist._views.widget import BoardWidget\nboard = BoardWidget()\nboard.show(report, {})\nboard"


def view(cell):
    return cell.locator(".nbdist:visible")


def tile(cell, rank):
    return cell.locator(f'button[data-rank="{rank}"]')


def test_click_ranks_while_a_cell_runs_then_stop_it_and_go_on(lab):
    cell = lab.start(
        f"%%distributed\nkept = rank\nprint({HOSTILE!r}, rank)\nif rank == 2:\n"
        "    wait_for('more'); print('second line'); wait_for('never')\ndist.barrier()"
    )
    tile(cell, 2).click()
    inspector = cell.locator(".nbd-inspector")
    expect(inspector).to_contain_text(f"{HOSTILE} 2")
    expect(inspector).to_contain_text("in wait_for")
    expect(view(cell)).to_have_count(1)  # the widget hides the updating HTML
    expect(view(cell)).to_contain_text(re.compile("Ranks 0-1 have waited .* for rank 2"))
    (lab.folder / "more").touch()
    expect(inspector).to_contain_text("second line")

    expect(tile(cell, 2)).to_be_focused()  # through all those updates
    lab.page.keyboard.press("ArrowLeft")
    expect(inspector).to_contain_text("rank 1: waiting")
    expect(tile(cell, 1)).to_have_attribute("aria-pressed", "true")
    lab.page.keyboard.press("Enter")
    expect(inspector).to_contain_text("Click a rank")

    lab.press_stop()
    expect(view(lab.finish(cell))).to_contain_text("You stopped the cell")
    expect(cell.locator(".jp-OutputArea button[data-rank]")).to_have_count(0)
    after = lab.run("%%distributed\ntotal = torch.tensor(kept); dist.all_reduce(total); int(total)")
    expect(after.locator(".jp-OutputArea")).to_contain_text("[0-2] 3")
    assert lab.page.evaluate("window.ran") is None


def test_a_slow_healthy_cell_leaves_no_gap(lab):
    cell = lab.start("%%distributed\nwait_for('enough')")
    expect(tile(cell, 0)).to_be_visible()
    (lab.folder / "enough").touch()
    expect(view(lab.finish(cell))).to_have_count(0)
    assert cell.locator(".jp-OutputArea").evaluate("area => area.offsetHeight") < 30


def test_an_error_shows_markup_as_text_and_unfolds(lab):
    cell = lab.run(f"%%distributed\nif rank == 1: torch.nn.Module().get_submodule({HOSTILE.replace('.', '')!r})")
    expect(view(cell)).to_contain_text(HOSTILE.replace(".", ""))
    expect(cell.locator(".nbd-frame.nbd-library").first).to_be_hidden()
    cell.locator("summary").first.click()
    expect(cell.locator(".nbd-frame.nbd-library").first).to_be_visible()
    assert cell.locator(".nbdist img, .nbdist script, .nbdist mjx-container").count() == 0


def test_without_widgets_the_html_updates(lab):
    lab.run("%config NBDist.widgets = 'never'")
    cell = lab.start("%%distributed\nif rank == 0: wait_for('html')\ndist.barrier()")
    expect(view(cell)).to_contain_text(re.compile("Ranks 1-2 have waited .* for rank 0"))
    assert view(cell).locator("button, summary").count() == 0
    (lab.folder / "html").touch()
    lab.finish(cell)
    lab.run("%config NBDist.widgets = 'auto'")


@pytest.mark.parametrize("code", [LIVE, STATIC], ids=["live", "static"])
def test_the_button_copies_with_and_without_the_clipboard_api(lab, code):
    page, cell = lab.page, lab.run(REPORT + code)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    expect(cell.locator(".nbd-pool code")).to_have_text("model")
    button = cell.locator(".nbdist").get_by_role("button")
    page.evaluate("window.board = navigator.clipboard")
    for api, press in (("board", lambda: button.press("Enter")), ("undefined", button.click)):  # as over plain http
        page.evaluate(f"Object.defineProperty(navigator, 'clipboard', {{value: {api}, configurable: true}})")
        page.evaluate("board.writeText('')")
        expect(button).to_have_text("Copy")
        press()
        expect(button).to_have_text("Copied")
        assert page.evaluate("board.readText()").rstrip("\n") == "\n".join(COMMANDS)
    page.evaluate("delete navigator.clipboard")
    assert page.evaluate("window.ran") is None


def test_an_untrusted_notebook_shows_the_commands_and_the_lanes_and_no_button(lab):
    report = Report("died", [1], **FIELDS, curves=simulated.curves(2))
    output = nbformat.v4.new_output("display_data", {"text/html": str(report_html(report, Live("name", 0.0)))})
    lab.run("%%distributed\ntime.sleep(0.1 * rank); dist.barrier()")
    timeline = lab.run("%dist_timeline")
    expect(timeline.locator("svg.nbd-lane")).to_have_count(3)
    expect(timeline.locator(".nbd-track code").first).to_be_hidden()
    lanes = nbformat.read(lab.save(), 4).cells[-1].outputs
    cell = nbformat.v4.new_code_cell(outputs=[output, *lanes])
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), lab.folder / "foreign.ipynb")
    lab.command("docmanager:open", path="foreign.ipynb", kernelPreference={"shouldStart": False})
    shown, lanes = (
        lab.page.get_by_role("tabpanel", name="foreign.ipynb").locator(".jp-RenderedHTML").nth(index)
        for index in (0, 1)
    )
    expect(lanes.locator(".nbd-track code")).to_have_text([re.compile("[░█]")] * 3)
    labels = [lanes.locator(".nbd-lanes").get_by_text(f"rank {rank}").bounding_box() for rank in range(3)]
    assert len({box["x"] for box in labels}) == 1 and len({box["y"] for box in labels}) == 3
    expect(shown.locator("pre code")).to_have_text("\n".join(COMMANDS))
    expect(shown.get_by_text("Out of date")).to_be_visible()
    assert re.search(r"rank 1: [▁-█]+ 0\.\d+", shown.inner_text())
    assert shown.locator("button, style").count() == 0 and "customElements" not in shown.inner_text()
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")
    lab.command("docmanager:open", path="notebook.ipynb")
    lab.page.wait_for_function("window.jupyterapp.shell.currentWidget?.context?.path === 'notebook.ipynb'")


def test_without_scripts_a_click_selects_the_commands(browser):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.set_content(report_html(Report("died", [1], **FIELDS)))
        page.locator(".nbd-commands pre").click()
        assert page.evaluate("String(getSelection())").rstrip("\n") == "\n".join(COMMANDS)
        assert page.get_by_role("button").count() == 0


def test_a_flood_leaves_the_page_working(lab):
    cell = lab.run(
        "%%distributed\nfor n in range(1000): print('x' * 100_000, end='\\n' * rank)\nprint('\\nthe end', rank)"
    )
    output = cell.locator(".jp-OutputArea")
    expect(output).to_contain_text("[0] the end 0")
    assert output.evaluate("area => /characters were cut/.test(area.textContent) && !/IOPub/.test(area.textContent)")
    lab.command("notebook:clear-cell-output")


def test_widgets_of_a_rank_work_both_ways_and_survive_a_reload(lab):
    cell = lab.run(
        "%%rank 1\nimport ipywidgets\n@ipywidgets.interact(word='one')\n"
        "def shout(word): print(word.upper(), 'from', rank)"
    )
    output = cell.locator(".jp-OutputArea").first
    expect(output).to_contain_text("ONE from 1")
    output.locator("input").fill("two")
    expect(output).to_contain_text("TWO from 1")
    expect(output).not_to_contain_text("ONE")
    lab.reload()
    expect(output.locator("input")).to_have_value("two")
    output.locator("input").fill("three")
    expect(output).to_contain_text("THREE from 1")


def test_a_stop_finishes_its_step_and_a_death_is_mended_by_the_copied_command(lab):
    lab.run(
        "%%distributed\nmodel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))\n"
        "class Slow(torch.optim.SGD):\n    def step(self):\n        print('updating')\n"
        "        if rank == 1: wait_for('updated')\n        super().step()\n"
        "optimizer = Slow(model.parameters())"
    )
    cell = lab.start("%%distributed\nwhile True:\n    model(torch.ones(2)).sum().backward()\n    optimizer.step()")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("updating")
    lab.press_stop()
    expect(cell).to_contain_text("Finishing step 1 on rank 1")
    (lab.folder / "updated").touch()
    expect(lab.finish(cell).locator(".nbd-pool")).to_contain_text("are equal across the ranks")

    cell = lab.run("%%distributed\nif rank == 1: os._exit(1)\ndist.barrier()")
    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    cell.get_by_role("button", name="Copy", exact=True).click()
    expect(lab.run(lab.page.evaluate("navigator.clipboard.readText()"))).to_contain_text("variables back, from rank")


def test_a_profile_is_drawn_and_the_users_names_stay_text(lab):
    cell = lab.run(f"""%%distributed --profile
class Sleeps(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.15 * (rank == 1))
        return super().forward(x)
net = torch.nn.Sequential()
net.add_module({HOSTILE.replace("window.", "")!r}, Sleeps(1, 1))
optimizer = torch.optim.SGD(net.parameters())
for _ in range(9):
    net(torch.ones(1)).backward()
    dist.barrier()
    optimizer.step()""")
    expect(view(cell).locator(".nbd-findings li").first).to_contain_text(HOSTILE.replace("window.", ""))
    assert lab.page.evaluate("window.ran") is None
    late = (
        view(cell).locator(".nbd-stacked .nbd-phase-forward").evaluate_all("all => all.map(each => each.offsetWidth)")
    )
    assert max(late) > view(cell).locator(".nbd-stacked").first.bounding_box()["width"] / 2
    expect(view(cell).locator(".nbd-heat")).to_have_count(3)


# This ends the notebook's kernel, so it comes last.
def test_a_magic_shows_its_options_and_tab_offers_the_ranks_names(lab):
    lab.run("%%distributed\nshard_sizes = 1\nif rank == 2: shard_of_the_last = 2")
    expect(lab.run("%dist_pull?").locator(".jp-OutputArea")).to_contain_text("--ranks")
    cell = lab.run("%dist_diff shard_sizes world_size")
    expect(cell).to_contain_text("(shard_sizes, world_size) is the same on every rank")
    cell.locator(".cm-content").click()
    lab.page.keyboard.press("End")
    lab.page.keyboard.type(" shard_")
    lab.page.keyboard.press("Tab")
    offered = lab.page.locator(".jp-Completer-item .jp-Completer-match")
    expect(offered).to_have_text(["shard_of_the_last", "shard_sizes"])
    offered.first.click()
    expect(cell.locator(".cm-content")).to_have_text("%dist_diff shard_sizes world_size shard_of_the_last")
    lab.run_again(cell)
    expect(cell).to_contain_text("on ranks 0-1, `shard_of_the_last` is not defined")


def test_a_hang_reads_in_both_themes_in_a_narrow_window_and_without_a_kernel(lab):
    cell = lab.run(HANG)
    expect(view(cell)).to_contain_text(re.compile("Ranks 0-1 wait in barrier #\\d+ for rank 2"))
    expect(view(cell).get_by_role("img", name="ranks 0-1 wait for rank 2")).to_be_visible()
    expect(cell.locator(".nbd-differs")).to_contain_text("not posted")

    def brightness():
        return int(re.search(r"\d+", view(cell).evaluate("view => getComputedStyle(view).color"))[0])

    assert brightness() < 100
    lab.set_theme("JupyterLab Dark")
    assert brightness() > 155

    lab.page.set_viewport_size({"width": 420, "height": 900})
    lab.page.wait_for_function(
        "view => view.getBoundingClientRect().right <= 420 && view.scrollWidth <= view.clientWidth",
        arg=view(cell).element_handle(),
    )
    lab.page.set_viewport_size({"width": 1200, "height": 1000})

    lab.reopen_without_kernel()
    expect(view(cell).get_by_role("img", name="ranks 0-1 wait for rank 2")).to_be_visible()
    expect(view(cell)).to_have_css("border-left-width", "4px")
