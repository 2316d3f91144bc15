# Each target first installs what it needs into .venv. ARGS goes to the benchmark or to pytest:
#   make bench ARGS=--help
#   make test ARGS="-k unpool"

PYTHON ?= python3
WORKERS ?= 2
VENV := .venv
BIN := $(VENV)/bin

.PHONY: bench test test-slow test-emulated lint clean

bench: $(VENV)/bench.installed
ifdef ARGS
	$(BIN)/slidewin bench $(ARGS)
else
	$(BIN)/slidewin bench stem
	$(BIN)/slidewin bench networks --model resnet18 --batch 1 --peers torch onnxruntime openvino
endif

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) -m 'not (slow or emulated or triton or huge or network)' $(ARGS)

# Long sweeps, and tests that start many processes.
test-slow: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) -m 'slow and not (emulated or triton or huge or network)' $(ARGS)

# Other CPUs and systems under qemu and Wine, and the CUDA kernels. See docs/platforms.md.
test-emulated: $(VENV)/test.installed
	$(BIN)/python -m pytest -n $(WORKERS) --dist loadfile -m 'emulated or triton' $(ARGS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

clean:
	rm -rf $(VENV) dist .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# The stamp is named after the extra that was installed.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --disable-pip-version-check --editable '.[$*]'
	touch $@
