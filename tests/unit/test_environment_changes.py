"""Which changes to the notebook's process are sent, and how a rank applies them."""

import shutil
import sys

import pytest

from nbdist._launch.options import Options
from nbdist._magics import environment_sync
from nbdist._rank.environment_sync import EnvironmentSync


@pytest.fixture
def changes(monkeypatch, tmp_path):
    """`changes(**options)` gives what the notebook would send for all that the test has done."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["/a", "/b"])
    history = environment_sync._History(environment_sync._look())
    return lambda **options: history.update(environment_sync._look(), Options(**options))


def test_private_variables_stay_on_the_notebooks_machine(changes, monkeypatch):
    for name, value in {"HF_TOKEN": "hush", "DATABASE": "pg://me:hush@db", "PATH": "/hush", "EPOCHS": "3"}.items():
        monkeypatch.setenv(name, value)
    sent = changes(hosts="far.invalid")
    assert "hush" not in repr(sent)
    assert ("EPOCHS", "3") in [(change.name, change.value) for change in sent.changes]
    assert {change.name for change in sent.changes if "was not sent" in change.value} >= {
        "HF_TOKEN",
        "DATABASE",
        "PATH",
    }
    assert sum("EPOCHS was sent" in change.value for change in sent.changes) == 1


def test_a_missing_folder_is_named_once(changes, monkeypatch, tmp_path):
    (folder := tmp_path / "only-here").mkdir()
    monkeypatch.chdir(folder)
    sent, notices = changes(), []
    shutil.rmtree(folder)
    follower = EnvironmentSync((), notices.append)
    follower.follow(sent)
    follower.follow(sent)
    assert len(notices) == 1 and str(folder) in notices[0]


def test_entries_of_the_search_path_keep_their_order(changes):
    sys.path[:] = ["/x", "/y", "/a", "/z"]
    changes()
    sys.path[:] = ["/z", "/x", "/y", "/a", "/z", "/w", "/y"]
    sent = changes()
    sys.path[:] = ["/a", "/own", "/b"]
    EnvironmentSync((), lambda text: None).follow(sent)
    assert sys.path == ["/z", "/x", "/y", "/a", "/own", "/w"]
