PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
MEASURE := PYTHONPATH=tests:benchmarks $(BIN)/python -m
# Tests spend much of their time waiting, so there are more workers than cores. 0 runs them one after the other.
WORKERS ?= 3
# Without cached bytecode, each of a pool's processes would compile nbdist again.
unexport PYTHONDONTWRITEBYTECODE

# The emulator is written against this CUDA build of torch.
EMULATED_TORCH := 2.14.1
EMULATED := .venv-emulated/bin/python
EMULATE := PYTHON=$(EMULATED) tests/emulator/run
GPU_TESTS := -m pytest tests/gpu $(ARGS)

.PHONY: demo demo-emulated lab test test-fast test-gpu test-emulated test-upstream test-versions wheels lint bench \
	bench-profile bench-emulated soak soak-emulated screenshots compiler test-emulated-pairs test-emulated-rest

demo: .venv/lab.installed
	$(BIN)/python scripts/run_notebook.py notebooks/01_quickstart.ipynb

demo-emulated: compiler .venv-emulated/lab.installed
	$(EMULATE) 2 $(EMULATED) scripts/run_notebook.py notebooks/01_quickstart.ipynb

lab: .venv/lab.installed
	$(BIN)/jupyter lab notebooks

test: .venv/test.installed build/deepspeed.installed
	$(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder $(ARGS)

test-fast: .venv/test.installed
	NBDIST_SHARE_OF_SEEDS=0.2 $(BIN)/python -m pytest tests/unit $(ARGS)

# With the folder that `make wheels` fills, and a torch that is installed already, this needs no network.
HAS_TORCH = $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch') and 'yes')"
ifeq ($(if $(wildcard wheels/requirements.txt),$(shell $(HAS_TORCH))),yes)
test-gpu:
	$(PYTHON) scripts/wheels.py install .venv-offline
	NBDIST_NEEDS_GPU=1 .venv-offline/bin/python $(GPU_TESTS)
else
test-gpu: .venv/test.installed
	NBDIST_NEEDS_GPU=1 $(BIN)/python $(GPU_TESTS)
endif

# Every part runs, whatever fails before it. The two halves can run side by side.
test-emulated:
	$(MAKE) --keep-going test-emulated-pairs test-emulated-rest

test-emulated-pairs: compiler .venv-emulated/test.installed
	NBDIST_NEEDS_GPU=1 NBDIST_GPU_RANKS=2 $(EMULATE) 2 $(EMULATED) $(GPU_TESTS)

# On the one device, two ranks share it over NCCL.
test-emulated-rest: compiler .venv-emulated/test.installed
	export NBDIST_NEEDS_GPU=1; status=0; \
	$(EMULATE) 4 $(EMULATED) -m pytest tests/emulator $(ARGS) || status=1; \
	NBDIST_GPU_RANKS=4 $(EMULATE) 4 $(EMULATED) $(GPU_TESTS) || status=1; \
	NBDIST_GPU_RANKS=2 $(EMULATE) 1 $(EMULATED) -m pytest tests/gpu/test_faults.py $(ARGS) || status=1; \
	$(EMULATE) 4 $(EMULATED) -m pytest tests/pool/test_course.py $(ARGS) || status=1; \
	exit $$status

test-upstream: .venv/test.installed
	NBDIST_WHOLE_SUITES=1 $(BIN)/python -m pytest -s tests/pool/test_upstream.py $(ARGS)

wheels:
	$(PYTHON) scripts/wheels.py fill $(ARGS)

test-versions:
	scripts/test_versions.sh

lint: .venv/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: .venv/test.installed build/torchtitan.installed
	$(MEASURE) speed $(ARGS)

bench-profile: .venv/test.installed
	$(MEASURE) profiles $(ARGS)

bench-emulated: compiler .venv-emulated/test.installed
	PYTHONPATH=tests:benchmarks $(EMULATE) 2 $(EMULATED) -m speed nccl $(ARGS)

soak: .venv/test.installed
	$(MEASURE) soak $(ARGS)

soak-emulated: compiler .venv-emulated/test.installed
	PYTHONPATH=tests:benchmarks $(EMULATE) 4 $(EMULATED) -m soak faults $(ARGS)

screenshots: .venv/test.installed
	$(BIN)/python scripts/screenshots.py

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing nbdist[$*] into .venv. The first time takes a few minutes."
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable ".[$*]"
	touch $@

# Apart from the rest, since accelerate and transformers import DeepSpeed wherever they find it.
build/deepspeed.installed: tests/deepspeed.txt | .venv/test.installed
	DS_BUILD_OPS=0 $(BIN)/python $(INSTALL) --no-deps --upgrade --target build/deepspeed --requirement $<
	touch $@

build/torchtitan.installed: benchmarks/speed/torchtitan.txt | .venv/test.installed
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target build/torchtitan --requirement $<
	touch $@

.venv-emulated/%.installed: pyproject.toml constraints.txt | $(EMULATED)
	@echo "Installing nbdist[$*] and torch's CUDA build into .venv-emulated. The first time takes minutes, and 6 GB."
	sed 's/^torch==.*/torch==$(EMULATED_TORCH)/' constraints.txt >.venv-emulated/constraints.txt
	$(EMULATED) $(INSTALL) --constraint .venv-emulated/constraints.txt --editable ".[$*]"
	touch $@

$(BIN)/python $(EMULATED):
	$(PYTHON) -m venv $(@:/bin/python=)

compiler:
	@command -v $(firstword $(CXX)) >/dev/null || { echo "The emulator needs a C++ compiler: install g++." >&2; exit 1; }
