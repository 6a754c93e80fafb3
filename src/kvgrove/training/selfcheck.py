"""A packed pass must give the hidden states of the model itself, up to that model's own rounding.

It runs on the caller's modules, not on a clone, since only they can gather sharded weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.models.rounding import ATTEMPTS, NOISE_FACTOR, nudge_embeddings
from kvgrove.training import routing
from kvgrove.training.context import TreeContext
from kvgrove.training.rows import read_rows
from kvgrove.tree.layout import find_layout

_LENGTH = 16
_SHARED = (_LENGTH, 6, 3, 0)  # how many tokens each row has in common with the first


def check_hidden_states(backbone: Any, device: torch.device) -> None:
    """Raise if any row is off, by the median of its tokens, in every attempt."""
    least, vocabulary = torch.tensor(torch.inf), backbone.config.get_text_config().vocab_size
    for attempt in range(ATTEMPTS):
        random = np.random.default_rng(attempt)
        tokens = random.integers(vocabulary // 8, vocabulary // 2, (len(_SHARED), _LENGTH))
        for row, shared in zip(tokens, _SHARED, strict=True):
            row[:shared] = tokens[0, :shared]
        ids = torch.from_numpy(tokens).to(device)
        with _evaluating(backbone, device):
            got, expected = _packed(backbone, ids), _own(backbone, ids)
            with nudge_embeddings(backbone):
                noise = _distance(_own(backbone, ids), expected)
        if not (errors := _distance(got, expected)).isfinite().all():
            raise ValueError(f"its hidden states are not finite in {expected.dtype}")
        least = least.minimum(errors / noise.clamp(min=1e-30))
        if least.max() <= NOISE_FACTOR:
            return
    raise ValueError(f"packed, its hidden states are off by {least.max():.3g} times its rounding")


@contextmanager
def _evaluating(backbone: Any, device: torch.device) -> Iterator[None]:
    """Autocast is off, or it would keep casts of the weights that lead to no gradient."""
    training = [module for module in backbone.modules() if module.training]
    try:
        for module in training:
            module.training = False
        eager = torch.compiler.set_stance("force_eager")
        with eager, torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        for module in training:
            module.training = True


def _own(backbone: Any, ids: Tensor) -> Tensor:
    states: Tensor = backbone.forward(input_ids=ids, use_cache=False)[0]
    return states


def _packed(backbone: Any, ids: Tensor) -> Tensor:
    rows = read_rows({"input_ids": ids})
    context = TreeContext(rows, find_layout(rows.keys, rows.offsets), ids.device)
    inputs = context.inputs()
    try:
        routing.enter(backbone, (), inputs)
        return context.unpack(backbone.forward(**inputs)[0])
    finally:
        routing.leave(backbone)


def _distance(states: Tensor, expected: Tensor) -> Tensor:
    """[rows]."""
    return (states.float() - expected.float()).square().sum(2).sqrt().quantile(0.5, dim=1).cpu()
