PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait on other processes, so more of them run at once than there are cores.
TEST_JOBS ?= 6
# The workers take the tests in the order of tests/support/order.py, and share the bytecode that one of them has compiled.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(TEST_JOBS) --dist loadgroup --no-loadscope-reorder

.PHONY: demo test test-all lint bench soak clean

demo: $(VENV)/.audio
	$(BIN)/clusterrun demo

test: lint
	$(PYTEST) -m 'not exhaustive'

# Also every combination of framework, fault and place, and the like.
test-all: lint
	$(PYTEST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One or a few: make bench ONLY="crash scale"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

soak: $(VENV)/.dev
	$(BIN)/python -m benchmarks.soak

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "clusterrun needs Python 3.10 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.audio: pyproject.toml | $(BIN)/python
	@echo "Installing clusterrun and PyTorch into $(VENV). The first time, this takes a few minutes."
	$(BIN)/pip install --quiet --editable '.[audio]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[audio,dev]'
	@touch $@ $(VENV)/.audio

clean:
	rm -rf $(VENV) .bench build dist *.egg-info .*_cache .hypothesis
