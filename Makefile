PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most tests wait on other processes, so more of them run at once than there are cores.
TEST_JOBS ?= 4

.PHONY: demo test lint bench soak clean

demo: $(VENV)/.audio
	$(BIN)/clusterrun demo

test: lint
	$(BIN)/pytest -n $(TEST_JOBS) --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One or a few: make bench ONLY="crash scale"
bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ONLY)

soak: $(VENV)/.audio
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
