PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
OLD_TRITON := .venv/triton-3.6.0

.PHONY: demo test lint test-old-triton gpu-check

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Idle OpenMP threads would spin on the core that the other test process needs.
test test-old-triton: export OMP_WAIT_POLICY := passive
# The tests start hundreds of interpreters, which should not each compile the package.
test test-old-triton: export PYTHONDONTWRITEBYTECODE :=

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-old-triton: $(INSTALLED) $(OLD_TRITON)
	PYTHONPATH=$(OLD_TRITON) $(BIN)/python -m pytest -q -n 2 tests/lowering -k "not cpu" --sequences 12

# Installs nothing, so that it runs with no network.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check --output gpu-check.json

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -e ".[dev]"
	touch $@

$(OLD_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install -q --no-deps --target $@ triton==3.6.0
