#!/bin/bash
# Builds Colab's notebook stack, checks that installing nbdist changes none of it, and runs the core tests there.
# Arguments, if any, go to pytest in place of the core tests.
set -euo pipefail
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python=$work/env/bin/python
unset PYTHONDONTWRITEBYTECODE # pip compiles nothing below, so each kernel and pool would compile torch again

pip() {
    "$python" -m pip --disable-pip-version-check "$@" 2>"$work/pip.log" || { tail -n 20 "$work/pip.log" >&2; return 1; }
}

"${PYTHON:-python3}" -m venv "$work/env"
pip install --quiet --no-compile --requirement scripts/constraints-colab.txt matplotlib pytest pytest-timeout tqdm
pip freeze | sort >"$work/before"

# With no constraints, as a user would.
pip install --quiet .
pip freeze | sort >"$work/after"
changed=$(comm -23 "$work/before" "$work/after")
if [[ -n $changed ]]; then
    printf 'Installing nbdist replaced packages of the hosted stack:\n%s\n' "$changed" >&2
    exit 1
fi
echo "Installing nbdist replaced nothing, and added: $(comm -13 "$work/before" "$work/after" | sed 's/[ =].*//' | xargs)"

if (($# == 0)); then
    set -- tests/pool/test_magics.py tests/pool/test_cells.py tests/pool/test_hangs.py \
        tests/pool/test_course.py::test_the_quickstart_loss_falls \
        tests/pool/test_export.py::test_a_script_computes_what_the_notebook_did
fi
"$work/env/bin/pytest" -q -p no:cacheprovider "$@"
