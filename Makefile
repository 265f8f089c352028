PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
MEASURE := PYTHONPATH=tests:benchmarks $(BIN)/python -m

.PHONY: demo lab test test-gpu test-versions lint bench soak screenshots

demo: .venv/lab.installed
	$(BIN)/python scripts/run_notebook.py notebooks/01_quickstart.ipynb

lab: .venv/lab.installed
	$(BIN)/jupyter lab notebooks

test: .venv/test.installed
	$(BIN)/python -m pytest $(ARGS)

test-gpu: .venv/test.installed
	NBDIST_NEEDS_GPU=1 $(BIN)/python -m pytest tests/gpu $(ARGS)

test-versions:
	scripts/test_versions.sh

lint: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/test.installed
	$(MEASURE) speed $(ARGS)

soak: .venv/test.installed
	$(MEASURE) soak $(ARGS)

screenshots: .venv/test.installed
	$(BIN)/python scripts/screenshots.py

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing nbdist[$*] into .venv. The first time takes a few minutes."
	$(INSTALL) ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv
