import pytest

from browser.lab import chromium, find_chromium, jupyterlab
from support import require


# Not for the session: Playwright keeps an event loop running in the main thread, which other tests would meet.
@pytest.fixture(scope="module")
def browser():
    executable = find_chromium()
    require(executable, "no browser: install chromium, or run `playwright install chromium`")
    with chromium(executable) as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """A notebook with a pool of three ranks, on which `wait_for(name)` waits for a file."""
    with jupyterlab(browser, tmp_path_factory.mktemp("lab")) as lab:
        lab.run("%load_ext nbdist\n%dist_init -n 3")
        lab.run(
            "%%distributed\nimport os, time\ndef wait_for(name):\n    while not os.path.exists(name): time.sleep(0.01)"
        )
        yield lab
        assert lab.hosts_asked <= {"127.0.0.1", None}
