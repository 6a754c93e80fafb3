PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin

# The tests start many processes, and each would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-install test-vllm test-eval test-trl test-families lint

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

test-eval: .venv/eval/ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/eval $(BIN)/pytest -q \
		tests/integrations/test_lm_eval.py tests/cli/test_evaluate.py

test-trl: .venv/trl/ready
	OMP_NUM_THREADS=1 PYTHONPATH=$(CURDIR)/.venv/trl/site-packages $(BIN)/pytest -q tests/trl

test-families: .venv/ready
	$(BIN)/pytest -q -rsp -n auto --maxprocesses 4 tests/every_family.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find src -name '*.cu' -o -name '*.cuh')
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[dev]"
	touch $@

$(BIN)/uv: | .venv/ready
	$(BIN)/pip install --quiet uv==0.13.15

# vLLM and the versions it needs, in a folder that only test-vllm puts in front of .venv's own.
.venv/vllm/ready: tests/vllm/requirements.txt | $(BIN)/uv
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps -r $<
	touch $@

# The same for lm-eval, without the packages that torch and transformers must go on sharing with it.
.venv/eval/ready: constraints.txt | $(BIN)/uv
	rm -rf $(@D)
	printf '%s\n' huggingface-hub numpy pyarrow | $(BIN)/uv pip install --quiet \
		--python $(BIN)/python --target $(@D) --constraint $< --excludes - lm-eval
	touch $@

# And for TRL. The engine follows the variables of any code that is not in a site-packages.
.venv/trl/ready: constraints.txt | $(BIN)/uv
	rm -rf $(@D)
	printf '%s\n' accelerate huggingface-hub numpy pyarrow torch transformers | $(BIN)/uv pip install \
		--quiet --python $(BIN)/python --target $(@D)/site-packages --constraint $< --excludes - trl
	touch $@
