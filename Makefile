PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: run test test-slow lint dev docs

run: $(VENV)/.plain
	$(VENV)/bin/flwr-faaa run $(ARGS)

test: dev
	$(VENV)/bin/pytest --numprocesses 2 --dist loadgroup

test-slow: dev
	$(VENV)/bin/pytest -m slow

lint: dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

dev: $(VENV)/.dev

docs: dev
	$(VENV)/bin/python -m flwr_faaa.app.settings_docs
	$(VENV)/bin/python docs/generate_api.py

$(VENV)/bin/pip:
	@$(PYTHON) -c '' 2>/dev/null || { \
	  echo "$(PYTHON) was not found. Ray, which runs Flower's simulation, has no build for a later Python."; \
	  echo "Install it with 'uv python install $(PYTHON_VERSION)', with 'pyenv install $(PYTHON_VERSION)' or from python.org,"; \
	  echo "or name an interpreter: make $(MAKECMDGOALS) PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.plain
