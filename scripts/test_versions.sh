#!/bin/bash
# Runs the core tests on other versions of torch and Python. Each takes a CUDA build of torch, of several gigabytes.
# Usage: test_versions.sh [PYTHON:TORCH ...]. The environments stay in build/versions.
set -uo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- python3.10:2.8.0 python3.10:2.11.0 python3.11:2.14.1 python3.13:2.13.0
failed=()
for pair in "$@"; do
    python=${pair%:*} torch=${pair##*:}
    env=build/versions/$(basename "$python")-torch$torch
    "$python" -m venv "$env" &&
        "$env/bin/python" -m pip install --quiet "torch==$torch" pytest pytest-timeout tqdm --editable . &&
        "$env/bin/python" -m pytest -q -k "not (trainer or accelerate or fabric)" \
            tests/unit/test_{internals,ledgers,ledger_service,looks,turn_end,stack_copies}.py \
            tests/pool/test_{cells,magics,hangs,healing,healthy,debugging,variables,ecosystem}.py \
            tests/pool/test_{training_events,transparency,moved_names,preloading,moved_code,recovery,stopping,saves}.py ||
        failed+=("$pair")
done
((${#failed[@]} == 0)) || { echo "Failed: ${failed[*]}"; exit 1; }
