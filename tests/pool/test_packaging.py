"""What users install works outside the checkout. The dependencies are borrowed from this environment."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from support import PATIENCE, require

ROOT = Path(__file__).parents[2]
LESSONS = sorted(path.name for path in (ROOT / "notebooks").glob("*.ipynb"))
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_installation(requirement, folder):
    venv.create(folder / "env", symlinks=True)
    python, command = folder / "env/bin/python", folder / "env/bin/nbdist"
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    # Plain paths: the .pth files in them, which point at the checkout, are not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, requirement, cwd=folder)

    assert run(python, "-c", "import nbdist; print(nbdist.__file__)", cwd=folder).startswith(str(packages))
    assert (packages / "nbdist/py.typed").exists()
    assert {path.suffix for path in (packages / "nbdist/_views/static").iterdir()} >= {".js", ".css"}
    run(command, "demo", "course", cwd=folder)
    assert sorted(path.name for path in (folder / "course").iterdir()) == LESSONS
    assert "torchrun" in run(command, "export", "course/01_quickstart.ipynb", cwd=folder)


def test_a_wheel_built_from_the_source_archive(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = (path for path in (ROOT / "nbdist").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert files == {str(path.relative_to(ROOT)) for path in sources} | {f"nbdist/_course/{name}" for name in LESSONS}
    check_installation(wheel, tmp_path)
    assert "added up correctly" in run(tmp_path / "env/bin/nbdist", "doctor", cwd=tmp_path)


def test_an_install_from_git(tmp_path):
    require((ROOT / ".git").exists(), "this is not a git checkout")
    check_installation(f"git+{ROOT.as_uri()}", tmp_path)
