PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OLD_TRITON := .venv/triton-3.6.0
OLD_TORCH := .venv/torch-2.11
# An idle process takes tests from the other's queue, so that none waits behind a long test.
PYTEST := -m pytest -q -n 2 --dist worksteal

# That Python, on the simulated GPU unless it has a real one or a torch without CUDA.
NEEDS_SIMULATOR := import torch; exit(not torch.version.cuda or torch.cuda.is_available())
with_a_gpu = $$($(1) -c '$(NEEDS_SIMULATOR)' && echo tests/simulated_gpu/run) $(1)

.PHONY: demo test test-slow test-all test-gpu lint test-old-triton test-gpu-old-torch gpu-check

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

TESTS := test test-slow test-gpu test-old-triton test-gpu-old-torch
# Idle OpenMP threads would spin on the core that the other test process needs.
$(TESTS): export OMP_WAIT_POLICY := passive
# The tests start hundreds of interpreters, which should not each compile the package.
$(TESTS): export PYTHONDONTWRITEBYTECODE :=

test: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "not slow and not gpu"
	$(call with_a_gpu,$(BIN)/python) $(PYTEST) -m "not slow and gpu"

test-slow: $(INSTALLED)
	$(BIN)/python $(PYTEST) -m "slow and not gpu"
	$(call with_a_gpu,$(BIN)/python) $(PYTEST) -m "slow and gpu"

test-all: test test-slow

test-gpu: $(INSTALLED)
	$(call with_a_gpu,$(BIN)/python) $(PYTEST) -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-old-triton: $(INSTALLED) $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python $(PYTEST) tests/lowering -k "not cpu" --sequences 12

# The oldest torch and Triton that are supported. They take several GB, so CI leaves this out.
test-gpu-old-torch: $(OLD_TORCH)/installed
	$(call with_a_gpu,$(OLD_TORCH)/bin/python) $(PYTEST) -m gpu

# Installs nothing, so that it runs with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu.check --output gpu-check.json

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(OLD_TORCH)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLD_TORCH)
	$(OLD_TORCH)/bin/python -m pip install -q -e ".[examples]" torch==2.11.0 triton==3.6.0 pytest pytest-xdist expecttest scipy
	touch $@

$(OLD_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install -q --no-deps --target $@ triton==3.6.0
