"""`--vllm-args`, for the benchmarks that start vLLM."""

import json
from typing import Annotated, Any

import typer

Option = Annotated[str, typer.Option("--vllm-args", help="More arguments of vllm.LLM, in JSON.")]


def read(text: str, **set_by: str) -> dict[str, Any]:
    """`set_by` names the arguments that it may not hold, and what sets each of them."""
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"--vllm-args must be a JSON object, got {text!r:.60}")
    if taken := [name for name in set_by if name in found]:
        raise ValueError(f"--vllm-args cannot set {taken[0]}: {set_by[taken[0]]} does")
    return found
