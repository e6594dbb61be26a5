PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/oldest
PARALLEL := --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint test-oldest gpu-check

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The lowest versions that pyproject.toml admits, which uv can resolve and pip cannot.
# The benchmark is left out: its peers' settings are those of the pinned versions.
test-oldest: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip compile --quiet pyproject.toml --python $(OLDEST) --resolution lowest-direct \
	    $(foreach extra,mcp parallel parquet plot ray serve,--extra $(extra)) -o $(OLDEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/pins.txt --editable '.[dev]'
	$(OLDEST)/bin/pytest $(PARALLEL) --ignore tests/test_engine_benchmark.py

# With a Python that already has CUDA torch. It installs and downloads nothing.
gpu-check:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA GPU. Set PYTHON to a Python with CUDA torch.')"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests/gpu
	HF_HUB_OFFLINE=1 $(PYTHON) -m benchmarks.engine --workloads gpu-samples --contenders scaffold

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing into .venv with every extra; the first time takes a few minutes."
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed
