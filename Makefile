PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run test lint

# Status 3 means that the model could not be downloaded.
run: .venv/ready
	$(BIN)/kvgrove generate --model $(MODEL) -n 4 --max-tokens 32 --temperature 0.7 \
		--input examples/questions.jsonl || { [ $$? = 3 ] \
		&& echo "The model could not be downloaded, so here is attention on made-up rollouts." \
		&& $(BIN)/kvgrove bench attention; }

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
