PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

.PHONY: run test test-install test-vllm test-families lint

# Status 3 means that the model could not be downloaded.
run: .venv/ready
	$(BIN)/kvgrove generate --model $(MODEL) -n 4 --max-tokens 32 --temperature 0.7 \
		--input examples/questions.jsonl || { [ $$? = 3 ] \
		&& echo "The model could not be downloaded, so here is attention on made-up rollouts." \
		&& $(BIN)/kvgrove bench attention; }

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-install: .venv/ready
	$(BIN)/pytest -q tests/installed.py

test-vllm: .venv/vllm/ready
	PYTHONPATH=$(CURDIR)/.venv/vllm $(BIN)/pytest -q -n 2 --dist worksteal \
		--confcutdir tests/vllm tests/vllm

test-families: .venv/ready
	$(BIN)/pytest -q -rsp -n auto --maxprocesses 4 tests/every_family.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror src/kvgrove/attn/backends/hopper/csrc/*
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

# vLLM and the versions it needs, in a folder that only test-vllm puts in front of .venv's own.
.venv/vllm/ready: tests/vllm/requirements.txt | .venv/ready
	rm -rf $(@D)
	$(BIN)/pip install --quiet uv==0.13.15
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps -r $<
	touch $@
