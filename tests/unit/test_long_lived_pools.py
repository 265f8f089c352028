"""What keeps a pool alive through a logout, and its files through a cleaning of the temporary folder."""

import os
import pwd
import time

import pytest

from nbdist._launch import logout
from nbdist._machine import temporary
from support.systemd import IN_A_LOGIN, fake_systemd

USER = pwd.getpwuid(os.getuid()).pw_name
KILLS = "KillUserProcesses=yes\nKillExcludeUsers=somebody"
IN_A_SCOPE = f"0::/user.slice/user-1000.slice/user@{os.getuid()}.service/app.slice/run-r1.scope\n"
IN_A_JOB = "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n"


@pytest.mark.parametrize(
    ("groups", "properties", "leaves"),
    [
        (IN_A_LOGIN, KILLS, True),
        (f"2:cpu:/\n1:name=systemd:{IN_A_LOGIN[3:]}", KILLS, True),
        (IN_A_LOGIN, "KillUserProcesses=no", False),
        (IN_A_LOGIN, f"KillUserProcesses=yes\nKillExcludeUsers=somebody {USER}", False),
        (IN_A_LOGIN, f"{KILLS}\nKillOnlyUsers=another", False),
        (IN_A_LOGIN, f"KillUserProcesses=no\nKillExcludeUsers=somebody\nKillOnlyUsers={USER}", True),
        (IN_A_JOB, KILLS, False),
        (IN_A_SCOPE, KILLS, False),
    ],
)
def test_a_pool_leaves_its_login_only_where_logind_would_kill_it(groups, properties, leaves, tmp_path, monkeypatch):
    fake_systemd(tmp_path, monkeypatch, properties)
    monkeypatch.setattr(logout, "_control_groups", lambda: groups)
    assert bool(logout.command_to_leave_the_session()) == leaves


@pytest.mark.parametrize(
    ("groups", "properties", "words"),
    [
        (IN_A_LOGIN, KILLS, "KillExcludeUsers"),
        (IN_A_LOGIN, "KillUserProcesses=no\nLinger=no", None),
        (IN_A_SCOPE, "Linger=no", "enable-linger"),
        (IN_A_SCOPE, "Linger=yes", None),
        (IN_A_JOB, f"{KILLS}\nLinger=no", None),
    ],
)
def test_a_pool_that_a_logout_would_end_says_so(groups, properties, words, tmp_path, monkeypatch):
    fake_systemd(tmp_path, monkeypatch, properties, has_user_manager=False)
    monkeypatch.setattr(logout, "_control_groups", lambda: groups)
    assert logout.command_to_leave_the_session() == []
    assert words in logout.warning() if words else logout.warning() == ""


def test_the_files_of_a_folder_in_use_never_look_old(tmp_path, monkeypatch):
    save = tmp_path / "pool/saves/weights"
    save.parent.mkdir(parents=True)
    save.touch()
    (outside := tmp_path / "outside").touch()
    (tmp_path / "pool/link").symlink_to(outside)
    for path in (save, save.parent, outside):
        os.utime(path, (0, 0))
    folder = temporary.FolderInUse(str(tmp_path / "pool"))
    folder.refresh()
    assert save.stat().st_mtime == 0

    later = time.time() + temporary.SECONDS_BETWEEN_REFRESHES + 1
    monkeypatch.setattr(time, "time", lambda: later)
    folder.refresh()
    assert all(path.stat().st_atime > 0 and path.stat().st_mtime > 0 for path in (save, save.parent))
    assert outside.stat().st_mtime == 0
