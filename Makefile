PYTHON ?= python3
VENV ?= .venv
PINS ?=

.PHONY: demo test lint

demo: $(VENV)/.has-qpnet
	$(VENV)/bin/qpnet train demo

test: $(VENV)/.has-dev
	$(VENV)/bin/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.has-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "qpnet needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-qpnet: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable . $(PINS)
	touch $@

$(VENV)/.has-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@ $(VENV)/.has-qpnet
