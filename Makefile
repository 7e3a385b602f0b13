PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install --disable-pip-version-check
PEERS := .venv-peers/foreign
TASK ?= What are the pros and cons of working from home?

.PHONY: demo test lint bench peers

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

peers: $(PEERS)/.has-peers  ## Other people's frameworks, for `pytest -m peers`.

# uv takes a fifth of pip's CPU for these, and compiles none of the many modules that are never imported.
$(PEERS)/.has-peers: tests/peers/requirements.txt tests/peers/package.json | $(VENV)/.has-dev
	$(PYTHON) -m venv --clear --without-pip $(PEERS)
	$(BIN)/uv pip install --python $(PEERS)/bin/python --quiet --no-cache --no-deps --requirement $<
	cp tests/peers/package.json $(PEERS)
	npm install --prefix $(PEERS) --silent --no-package-lock --ignore-scripts --no-audit --no-fund
	@touch $@

$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing beamtree[$*] into $(VENV)" >&2
	@$(INSTALL) --quiet --constraint constraints.txt --editable ".[$*]"
	@touch $@

# Debian's python3 comes without ensurepip unless python3-venv is installed.
$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "beamtree needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -m venv $(VENV) || { rm -rf $(VENV); exit 1; }
