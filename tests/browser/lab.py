"""Real JupyterLab in headless Chromium, for the tests and for scripts/screenshots.py."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import nbformat
from playwright.sync_api import expect, sync_playwright

from support import PATIENCE, wait_until

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False, "doNotDisturbMode": True},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "docmanager-extension/plugin": {"autosave": False},
}
_NOTEBOOK = "window.jupyterapp.shell.currentWidget"


def find_chromium():
    if found := shutil.which("chromium") or shutil.which("chromium-browser"):
        return found
    with sync_playwright() as playwright:
        own = playwright.chromium.executable_path
    return own if os.path.exists(own) else None


@contextlib.contextmanager
def chromium(executable):
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_OFFLINE)
        try:
            yield browser
        finally:
            browser.close()


@contextlib.contextmanager
def jupyterlab(browser, folder, **page_options):
    """An empty notebook, open in a server of its own."""
    folder, token = Path(folder), secrets.token_hex(16)
    for name, values in _SETTINGS.items():
        file = folder / f".settings/@jupyterlab/{name}.jupyterlab-settings"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(values))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(metadata={"kernelspec": kernel}), folder / "notebook.ipynb")
    places = (
        "JUPYTER_CONFIG_DIR",
        "JUPYTER_DATA_DIR",
        "JUPYTER_RUNTIME_DIR",
        "JUPYTERLAB_WORKSPACES_DIR",
        "IPYTHONDIR",
    )
    environment = {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    environment.update({name: str(folder / f".{name.lower()}") for name in places}, CUDA_VISIBLE_DEVICES="")
    environment.update(JUPYTERLAB_SETTINGS_DIR=str(folder / ".settings"), JUPYTER_TOKEN=token)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly", "--LabApp.news_url="),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with open(folder / ".server.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
    try:
        port = wait_until(lambda: _port(server, folder))
        with browser.new_context(**{"viewport": {"width": 1200, "height": 1000}, **page_options}) as context:
            context.set_default_timeout(PATIENCE * 1000)
            yield Lab(context.new_page(), f"http://127.0.0.1:{port}/lab/tree/notebook.ipynb?token={token}", folder)
    finally:
        server.terminate()
        server.wait()


def _port(server, folder):
    assert server.poll() is None, (folder / ".server.log").read_text()
    for file in (folder / ".jupyter_runtime_dir").glob("jpserver-*.json"):
        with contextlib.suppress(ValueError):
            return json.loads(file.read_text())["port"]
    return None


class Lab:
    def __init__(self, page, url, folder):
        self.page = page
        self.folder = folder
        self.hosts_asked = set()
        page.on("request", lambda request: self.hosts_asked.add(urlsplit(request.url).hostname))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(url)
        self._wait_for_kernel()
        if page.evaluate("!window.jupyterapp.shell.leftCollapsed"):
            self.command("application:toggle-left-area")

    def start(self, code):
        """Run the code in a new last cell, without waiting for it. Returns the cell's locator."""
        count = self.page.evaluate(
            f"""source => {{
                const notebook = {_NOTEBOOK}.content, cells = notebook.model.sharedModel;
                cells.addCell({{cell_type: "code", source, metadata: {{trusted: true}}}});
                return cells.cells.length;
            }}""",
            code,
        )
        cell = self.page.locator(".jp-Notebook .jp-Cell").nth(count - 1)
        cell.scroll_into_view_if_needed()
        self.run_again(cell)
        return cell

    def run_again(self, cell):
        # All in one go, since JupyterLab moves the focus to an earlier cell a moment after a prompt was answered.
        cell.evaluate(
            f"""node => {{
                const notebook = {_NOTEBOOK}.content;
                notebook.activeCellIndex = notebook.widgets.findIndex((cell) => cell.node === node);
                notebook.deselectAll();
                window.jupyterapp.commands.execute("notebook:run-cell");
            }}"""
        )

    def finish(self, cell):
        expect(cell.locator(".jp-InputPrompt")).to_contain_text(re.compile(r"\[\d+\]"))
        return cell

    def run(self, code):
        return self.finish(self.start(code))

    def press_stop(self):
        self.page.locator('.jp-NotebookPanel-toolbar [data-command="notebook:interrupt-kernel"]').click()

    def command(self, name, **arguments):
        self.page.evaluate("([name, given]) => { window.jupyterapp.commands.execute(name, given) }", [name, arguments])

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=name)
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", name)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def save(self):
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return self.folder / "notebook.ipynb"

    def reload(self):
        self.save()
        self.page.reload()
        self._wait_for_kernel()

    def reopen_without_kernel(self):
        self.save()
        self.page.evaluate(f"{_NOTEBOOK}.sessionContext.shutdown()")
        self.page.evaluate(f"{_NOTEBOOK}.dispose()")
        expect(self.page.locator(".jp-Notebook")).to_have_count(0)
        self.command("docmanager:open", path="notebook.ipynb", kernelPreference={"shouldStart": False})
        self.page.wait_for_function(f"{_NOTEBOOK}?.context?.isReady && !{_NOTEBOOK}.sessionContext.session")

    def _wait_for_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
