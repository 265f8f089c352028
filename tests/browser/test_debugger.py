"""JupyterLab's own debugger on the ranks, by mouse."""

from playwright.sync_api import expect

from browser.lab import jupyterlab

CELL = """%%distributed
def average(values):
    total = values.sum()
    dist.all_reduce(total)
    return total / world_size

mean = average(torch.arange(3.0) + 10 * rank)
print("the mean is", mean.item())"""


def frame_of(page, rank):
    return page.locator(".jp-DebuggerCallstackFrame", has_text=f"rank {rank}: average")


def click_gutter(page, cell, number):
    gutter = cell.locator("div.cm-breakpoint-gutter").bounding_box()
    line = cell.locator(".cm-line").nth(number - 1).bounding_box()
    page.mouse.click(gutter["x"] + gutter["width"] / 2, line["y"] + line["height"] / 2)


def stop_at_the_all_reduce(lab):
    page = lab.page
    page.locator(".jp-DebuggerBugButton").click()
    expect(page.locator(".jp-DebuggerBugButton")).to_have_attribute("aria-pressed", "true")
    lab.run("%load_ext nbdist\n%dist_init -n 2")
    cell = lab.run(CELL)
    click_gutter(page, cell, 4)
    expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(1)
    lab.command("notebook:run-cell")
    for rank in (0, 1):
        expect(frame_of(page, rank)).to_contain_text(":4")
    return cell


def test_a_gutter_breakpoint_stops_the_ranks_and_the_buttons_move_them(browser, tmp_path):
    with jupyterlab(browser, tmp_path) as lab:
        cell, page = stop_at_the_all_reduce(lab), lab.page
        variables, frames = page.locator(".jp-DebuggerVariables"), page.locator(".jp-DebuggerCallstackFrame")
        frame_of(page, 0).click()
        expect(variables).to_contain_text("tensor(3.)")
        frame_of(page, 1).click()
        expect(variables).to_contain_text("tensor(33.)")
        page.locator('#jp-debugger-sidebar [data-command="debugger:next"]').click()
        for rank in (0, 1):
            expect(frame_of(page, rank)).to_contain_text(":5")
        expect(variables).to_contain_text("tensor(36.)")
        page.locator('#jp-debugger-sidebar [data-command="debugger:continue"]').click()
        expect(lab.finish(cell)).to_contain_text("the mean is 18.0")
        expect(frames).to_have_count(0)

        definition = lab.run("def double(x):\n    return 2 * x\n%dist_push double")
        click_gutter(page, definition, 2)
        expect(page.locator(".jp-DebuggerBreakpoint")).to_have_count(2)
        cell = lab.start("%%distributed\nprint('twice is', double(21))")
        for rank in (0, 1):
            expect(frames.filter(has_text=f"rank {rank}: double")).to_contain_text(":2")
        expect(definition.locator(".jp-DebuggerEditor-highlight")).to_contain_text("return 2 * x")
        page.locator('#jp-debugger-sidebar [data-command="debugger:continue"]').click()
        expect(lab.finish(cell)).to_contain_text("twice is 42")
