PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
TASK ?= What are the pros and cons of working from home?

.PHONY: demo test lint bench

demo: $(VENV)/.has-local  ## A team of agents answers TASK on a small local model.
	$(BIN)/beamtree run "$$TASK"
demo: export TASK := $(TASK)

test: $(VENV)/.has-dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

lint: $(VENV)/.has-dev $(VENV)/.has-local $(VENV)/.has-cluster
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing beamtree[$*] into $(VENV)" >&2
	@$(INSTALL) ".[$*]"
	@touch $@

# Debian's python3 comes without ensurepip unless python3-venv is installed.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "beamtree needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }
