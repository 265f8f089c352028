"""JupyterLab queues every cell of a Run All at once, so only the kernel can drop those after the stop."""

from playwright.sync_api import expect

import nbdist
from browser.lab import jupyterlab
from nbdist._cli import main

TRAIN = """%%distributed --background
import os, time
model = 'trained'
print('training')
while not os.path.exists('enough'):
    time.sleep(0.01)"""


def test_restart_and_run_all_keeps_the_training_and_its_model(browser, tmp_path):
    with jupyterlab(browser, tmp_path) as lab:
        try:
            attaching = lab.run("%load_ext nbdist\n%dist_init -n 2 --keep lab")
            set_up = lab.run("%%distributed\nmodel = 'fresh'")
            expect(lab.run(TRAIN).locator(".jp-OutputArea").first).to_contain_text("training")
            waiting = lab.start("print('now', 'waiting')\n%dist_wait")
            expect(waiting).to_contain_text("now waiting")

            lab.command("notebook:restart-run-all")
            lab.page.locator(".jp-Dialog .jp-mod-accept").click()
            expect(attaching).to_contain_text("It is running In[3]")
            expect(set_up).to_contain_text("this was not run")
            expect(waiting.locator(".jp-InputPrompt")).to_have_text("[ ]:")

            (tmp_path / "enough").touch()
            lab.run_again(waiting)
            lab.finish(waiting)
            lab.command("notebook:run-all-cells")
            expect(set_up).to_contain_text("Its last cell, In[3], finished")
            # The kernel drops only the requests that have reached it, so on a busy machine the last cell may run.
            expect(waiting.locator(".jp-InputPrompt")).not_to_have_text("[*]:")
            with nbdist.attach("lab", quiet=True) as session:
                assert session.pull("model") == ["trained", "trained"]
        finally:
            main(["stop", "lab"])
