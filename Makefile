PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint

run: .venv/ready
	$(BIN)/kvgrove bench attention

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 4

.PHONY: test-install
test-install: .venv/ready
	$(BIN)/pytest -q tests/installed.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
