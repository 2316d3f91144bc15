# Each target first installs what it needs into .venv, at the versions in constraints.txt.
# ARGS goes to the benchmark or to pytest:
#   make bench ARGS=--help
#   make test ARGS="-k unpool"

PYTHON ?= python3
WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/pip install --disable-pip-version-check --constraint constraints.txt
NEWEST := .venv-newest
UV := $(NEWEST)/bin/uv

.PHONY: bench gpu test test-slow test-emulated test-newest constraints lint clean

bench: $(VENV)/bench.installed
ifdef ARGS
	$(BIN)/slidewin bench $(ARGS)
else
	$(BIN)/slidewin bench stem
	$(BIN)/slidewin bench networks --model resnet18 --batch 1 --peers torch onnxruntime openvino
endif

# Tests and times the CUDA kernels on a GPU, with the PyTorch and the Triton that $(PYTHON) has. See docs/cuda.md.
gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/.gpu-tools:$(PYTHONPATH)
gpu: FETCH = timeout 18 $(PYTHON) -m pip install --quiet --target .gpu-tools
gpu:
	-$(PYTHON) -c 'import numpy' 2>/dev/null || $(FETCH) numpy
	-$(PYTHON) -c 'import ml_dtypes' 2>/dev/null || $(FETCH) --no-deps ml_dtypes
	-$(PYTHON) -c 'import pytest, xdist' 2>/dev/null || $(FETCH) pytest pytest-xdist
	timeout 540 $(PYTHON) benchmarks/gpu.py $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) -m 'not (slow or emulated or triton or huge or network or zoo)' $(ARGS)

# Long sweeps, and tests that start many processes.
test-slow: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) -m 'slow and not (emulated or triton or huge or network or zoo)' $(ARGS)

# Other CPUs and systems under qemu and Wine, and the CUDA kernels. See docs/platforms.md.
test-emulated: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m 'emulated or triton' $(ARGS)

# The quick, slow and CUDA tests, on the newest release of every dependency, in an environment of their own.
test-newest: $(UV)
	$(UV) pip install --python $(NEWEST)/bin/python --upgrade --editable '.[test]'
	$(NEWEST)/bin/python -m pytest -n $(WORKERS) -m 'not (emulated or huge or network or zoo)' $(ARGS)

# Moves every pin to the newest release that constraints.in allows, for all platforms and Python versions at once.
constraints: $(UV)
	$(UV) pip compile pyproject.toml constraints.in --all-extras --universal --python-version 3.11 --upgrade \
		--no-annotate --quiet --custom-compile-command 'make constraints' --output-file constraints.txt

lint: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf $(VENV) $(NEWEST) .gpu-tools dist .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(UV):
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --disable-pip-version-check uv

# The stamp is named after the extra that was installed.
# The build back end is installed first, since pip's own build environment would ignore its pin.
$(VENV)/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) hatchling editables
	$(INSTALL) --no-build-isolation --editable '.[$*]'
	touch $@
