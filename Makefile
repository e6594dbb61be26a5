PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv/peers
OLDEST := .venv/oldest
WHEELS := .wheels
WHEELS_FOR ?= 3.12
PARALLEL := --numprocesses 2 --dist loadfile
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test test-quick lint test-peers test-oldest gpu-check gpu-wheels

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL)

# For the edit loop: the scheduler, the methods and the files, without the slowest of their tests.
SLOW := controllers/test_on_models.py controllers/answers/test_answers.py core/base/test_child.py \
    core/identity/test_identity.py runs/output/test_nothing_is_lost.py runs/view trtllm/test_tasks.py
test-quick: .venv/.installed-dev
	$(BIN)/pytest $(PARALLEL) --quiet tests/core tests/controllers tests/runs tests/testing tests/trtllm \
	    tests/engine/scheduling tests/manual/test_public_api.py $(addprefix --ignore tests/,$(SLOW))

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Slow tests against real clients, trainers and vLLM. VLLM_PYTHON names a Python that has vLLM.
test-peers: $(PEERS)/.installed
	$(PEERS)/bin/pytest tests/peers

$(PEERS)/.installed: pyproject.toml constraints.txt $(wildcard tests/peers/*.txt) | $(BIN)/python
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet --constraint constraints.txt --editable '.[serve]' pytest pytest-timeout \
	    $(foreach pins,$(wildcard tests/peers/*.txt),--requirement $(pins))
	@touch $@

# The lowest versions that pyproject.toml admits, which uv can resolve and pip cannot.
# The benchmark is left out: its peers' settings are those of the pinned versions.
test-oldest: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip compile --quiet pyproject.toml --python $(OLDEST) --resolution lowest-direct \
	    $(foreach extra,mcp parquet plot ray serve,--extra $(extra)) -o $(OLDEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/pins.txt --editable '.[dev]'
	$(OLDEST)/bin/pytest $(PARALLEL) --ignore tests/test_engine_benchmark.py

# With a Python that already has CUDA torch. It downloads nothing, and installs nothing in that Python.
gpu-check: export HF_HUB_OFFLINE := 1
gpu-check: export PYTHONPATH := $(CURDIR)/$(WHEELS)/site$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	@$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA GPU. Set PYTHON to a Python with CUDA torch.')"
	$(if $(wildcard $(WHEELS)/*.whl),$(PYTHON) -m pip install --quiet --no-index --no-deps --upgrade --target $(WHEELS)/site $(WHEELS)/*.whl)
	$(PYTHON) -m pytest tests/gpu --ignore tests/gpu/test_compiling.py
	$(PYTHON) -m benchmarks.engine --workloads gpu-samples gpu-reasoning --rounds 1

# What gpu-check needs and a machine set up for transformers often lacks, to carry to one that is offline.
gpu-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --constraint constraints.txt --only-binary :all: \
	    --python-version $(WHEELS_FOR) $(foreach libc,17 28 31,--platform manylinux_2_$(libc)_x86_64) \
	    --platform manylinux2014_x86_64 pydantic llguidance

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
