PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: example install test lint docs command-reference bench

example: $(VENV)/installed
	$(BIN)/mpfl solve examples/market/market.toml

install: $(VENV)/installed

test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

command-reference: $(VENV)/installed
	$(BIN)/typer mpfl.cli.app utils docs --name mpfl --title 'The command' --output docs/reference/command.md

bench: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --group bench
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade 'pip>=25.1'
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[ray]' --group dev
	touch $@
