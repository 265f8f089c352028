#!/bin/bash
# Does what repo2docker would do with binder/, but without Docker, and runs the course in the result. Needs micromamba.
# It tests the last commit, as Binder would.
set -euo pipefail
cd "$(dirname "$0")/.."

command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
git clone --quiet . "$work/repository"
cd "$work/repository"

echo "Checking the files with repo2docker's own code"
python3 -m venv "$work/repo2docker"
"$work/repo2docker/bin/pip" install --quiet jupyter-repo2docker==2026.4.0 2>"$work/pip.log" || { tail "$work/pip.log" >&2; exit 1; }
"$work/repo2docker/bin/python" - <<'PYTHON'
from repo2docker.app import Repo2Docker

app = Repo2Docker()
pack = next(pack for kind in app.buildpacks if (pack := kind(base_image=app.base_image)).detect())
assert type(pack).__name__ == "CondaBuildPack", pack
pack.platform = app.platform
assert pack.python_version == "3.12" and any("py-3.12-" in name for name in pack.get_build_script_files())
dockerfile = pack.render()
for step in ('--file "binder/environment.yml"', "RUN ./binder/postBuild"):
    assert step in dockerfile, f"the Dockerfile lacks {step}"
PYTHON

echo "Building the environment"
# The packages after the file are those of repo2docker's base environment that a kernel meets.
micromamba create --quiet --yes --prefix "$work/env" --file binder/environment.yml jupyterlab=4 notebook=7 ipywidgets=8
export PATH=$work/env/bin:$PATH
./binder/postBuild >"$work/postBuild.log" 2>&1 || { tail -n 20 "$work/postBuild.log" >&2; exit 1; }
python -c "import torch; assert torch.version.cuda is None, 'this torch has CUDA'"

nbdist doctor
for lesson in notebooks/*.ipynb; do
    python scripts/run_notebook.py "$lesson" >"$work/lesson.log" 2>&1 || { cat "$work/lesson.log" >&2; exit 1; }
    tail -n 1 "$work/lesson.log"
done
