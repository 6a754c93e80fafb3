"""Brings a prompt's samples back together, after TRL has dealt them out to micro-batches."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

Batch = dict[str, Any]

# [rows, completion tokens, ...], which TRL cuts to each micro-batch's longest completion
_PER_TOKEN = (
    *("completion_ids", "completion_mask", "tool_mask", "sampling_mask"),
    *("old_per_token_logps", "ref_per_token_logps", "sampling_per_token_logps"),
)


def interchangeable(count: int, uses: range, first_in_step: int, step_size: int) -> list[list[int]]:
    """Those of `count` micro-batches that are always trained on in the same optimizer steps.

    Micro-step `use` takes micro-batch `use % count`. An optimizer step has `step_size` of them, and
    one began at `first_in_step`.
    """
    groups = defaultdict(list)
    for index in range(count):
        steps = ((use - first_in_step) // step_size for use in uses if use % count == index)
        groups[tuple(steps)].append(index)
    return list(groups.values())


def regroup(batches: Sequence[Batch], multiple: int) -> list[Batch]:
    """The same rows in batches of the same sizes, by prompt and then by length.

    Prompts that start alike become neighbours too. Completions are padded to a `multiple`.
    """
    if len(batches) == 1 or "pixel_values" in batches[0]:  # rows with images share nothing
        return list(batches)
    whole = {name: _join(name, [batch[name] for batch in batches]) for name in batches[0]}
    ids, masks = whole["prompt_ids"].cpu().numpy(), whole["prompt_mask"].bool().cpu().numpy()
    prompts = [row[mask].tobytes() for row, mask in zip(ids, masks, strict=True)]
    lengths = (whole["completion_mask"].flip(1).cumsum(1) > 0).sum(1).tolist()  # gaps included
    order = sorted(range(len(prompts)), key=lambda row: (prompts[row], lengths[row]))

    regrouped = []
    for batch in batches:
        size = len(batch["prompt_ids"])
        rows, order = order[:size], order[size:]
        width = -(-max(1, *(lengths[row] for row in rows)) // multiple) * multiple
        regrouped.append({name: _take(name, value, rows, width) for name, value in whole.items()})
    return regrouped


def _join(name: str, parts: list[Any]) -> Any:
    if name in _PER_TOKEN:
        return pad_sequence([row for part in parts for row in part], batch_first=True)
    if isinstance(parts[0], list):
        return [row for part in parts for row in part]
    return torch.cat(parts) if _has_rows(parts[0]) else parts[0]


def _take(name: str, value: Any, rows: list[int], width: int) -> Any:
    if name in _PER_TOKEN:
        return value[rows, :width]
    if isinstance(value, list):
        return [value[row] for row in rows]
    return value[rows] if _has_rows(value) else value


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
