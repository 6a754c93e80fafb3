"""The batches of one run of vLLM's engine. `make test-vllm` checks that they still are.

The model has a layer with a window and one without, so each step has two lines. Prompts share a
tree of prefixes, prefill comes in chunks beside decode, and a request is preempted.
"""

import json
from pathlib import Path

PATH = Path(__file__).with_name("vllm_batches.jsonl")
FIELDS = ("window", "seq_lens", "query_start_loc", "block_table", "slot_mapping")


def read():
    return [json.loads(line) for line in PATH.read_text().splitlines()]
