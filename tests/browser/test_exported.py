import nbclient
import nbconvert
import nbformat
from playwright.sync_api import expect

CELLS = [
    "%load_ext nbdist\n%dist_init -n 2 --env CUDA_VISIBLE_DEVICES=",
    "%%distributed\nimport time\nprint('working'); time.sleep(2 * rank); dist.barrier()",
    "%dist_timeline",
    "%%distributed\nif rank: dist.barrier()",
    "%%rank 1\nraise ValueError('<script>window.ran = 1</script>')",
    "%dist_status",
    "%%distributed --background --watch w\nw = torch.ones(1, requires_grad=True)\nopt = torch.optim.SGD([w])\n"
    "for _ in range(5): w.sum().backward(); opt.step(); time.sleep(0.05)",
    "%dist_wait",
]


def test_a_notebook_run_by_nbclient_reads_well_as_html(browser, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in CELLS])
    nbclient.execute(notebook, cwd=str(tmp_path), allow_errors=True, kernel_name="python3")
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    page = browser.new_context(offline=True).new_page()  # nbconvert's own template links to a CDN
    page.set_content(nbconvert.HTMLExporter().from_notebook_node(notebook)[0], wait_until="domcontentloaded")
    expect(page.locator(".nbdist .nbd-finding")).to_contain_text(
        ["Rank 1 is the straggler", "Rank 1 waits in barrier", "<script>window.ran = 1</script>", "2 idle"]
    )
    assert page.locator(".nbdist:not(:has(.nbd-plot))").count() == 4
    expect(page.get_by_role("img", name="w by step").first).to_be_visible()
    expect(page.get_by_role("img", name="rank 1 waits for rank 0")).to_be_visible()
    assert page.evaluate("window.ran") is None
