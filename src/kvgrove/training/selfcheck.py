"""A packed pass must give the hidden states of the model itself, up to that model's own rounding.

It runs on the caller's modules, not on a clone, since only they can gather sharded weights.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kvgrove.models.layers import inspect_forward
from kvgrove.models.patches import added_code
from kvgrove.models.rounding import ATTEMPTS, NOISE_FACTOR, nudge_embeddings
from kvgrove.training.context import TreeContext
from kvgrove.training.routing import run_unhooked
from kvgrove.training.rows import read_rows
from kvgrove.tree.layout import find_layout

_LENGTH = 16
_SHARED = (_LENGTH, 6, 3, 0)  # how many tokens each row has in common with the first


def can_check_now(backbone: Any) -> bool:
    """If not, the check waits for the first call. Of several ranks, some may lack the weights."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False
    try:
        with _evaluating(backbone, device := backbone.device):
            _own(backbone, torch.zeros(1, 2, dtype=torch.long, device=device)).cpu()
    except Exception:  # it needs its weights, a GPU or autocast first
        return False
    return True


def check_backbone(backbone: Any, device: torch.device) -> None:
    """The inspection finds what no short trial would, such as a window that is only in the mask."""
    with _evaluating(backbone, device):
        inspect_forward(backbone, partial(run_unhooked, backbone), device)
        with _without_zeros(backbone):
            _check_hidden_states(backbone, device)


def _check_hidden_states(backbone: Any, device: torch.device) -> None:
    """Raise if any row is off, by the median of its tokens, or any one token, in every attempt.

    One token is measured against the token that rounding moves most, as by another expert.
    """
    by_row = by_token = torch.tensor(torch.inf, device="cpu")
    vocabulary = backbone.config.get_text_config().vocab_size
    for attempt in range(ATTEMPTS):
        random = np.random.default_rng(attempt)
        tokens = random.integers(vocabulary // 8, vocabulary // 2, (len(_SHARED), _LENGTH))
        for row, shared in zip(tokens, _SHARED, strict=True):
            row[:shared] = tokens[0, :shared]
        ids = torch.from_numpy(tokens).to(device)
        got, expected = _packed(backbone, ids), _own(backbone, ids)
        with nudge_embeddings(backbone):
            noise = _distance(_own(backbone, ids), expected)
        if not (errors := _distance(got, expected)).isfinite().all():
            raise ValueError(f"its hidden states are not finite in {expected.dtype}")
        noise = noise.clamp(min=1e-30)
        by_row = by_row.minimum(errors.quantile(0.5, dim=1) / noise.quantile(0.5, dim=1))
        by_token = by_token.minimum(errors / noise.max())
        if (worst := by_row.max().maximum(by_token.max())) <= NOISE_FACTOR:
            return
    raise ValueError(f"packed, its hidden states are off by {worst:.3g} times its rounding")


@contextmanager
def _evaluating(backbone: Any, device: torch.device) -> Iterator[None]:
    """Autocast must not keep these casts of the weights, which lead to no gradient."""
    training = [module for module in backbone.modules() if module.training]
    try:
        for module in training:
            module.training = False
        eager = torch.compiler.set_stance("force_eager")
        is_cast = torch.is_autocast_enabled(device.type)
        with (
            eager,
            torch.no_grad(),
            torch.autocast(device.type, None, is_cast, cache_enabled=False),
        ):
            yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def _without_zeros(backbone: nn.Module) -> Iterator[None]:
    """Added modules often start behind a weight of zero, which would hide what they do.

    A random weight stands in for it meanwhile.
    """
    random, swapped = torch.Generator().manual_seed(0), []
    try:
        for module in backbone.modules() if added_code(backbone) else ():
            for name, own in module._parameters.items():
                if own is not None and _is_unmanaged(own) and own.numel() and not own.any():
                    drawn = torch.randn(own.shape, generator=random, device="cpu")
                    stand_in = nn.Parameter((drawn * own.shape[1:].numel() ** -0.5 / 2).to(own))
                    swapped.append((module._parameters, name, own, stand_in))
                    module._parameters[name] = stand_in
        yield
    finally:
        for table, name, own, stand_in in swapped:
            if table.get(name) is stand_in:  # unless FSDP has set it since
                table[name] = own


def _is_unmanaged(weight: Tensor) -> bool:
    """FSDP and DeepSpeed mark their weights, and the first would keep a stand-in's values."""
    is_plain = type(weight) is nn.Parameter and vars(weight).keys() <= {"_is_hf_initialized"}
    return is_plain and weight.is_floating_point() and not weight.is_meta


def _own(backbone: Any, ids: Tensor) -> Tensor:
    states: Tensor = run_unhooked(backbone, input_ids=ids, use_cache=False)[0]
    return states


def _packed(backbone: Any, ids: Tensor) -> Tensor:
    rows = read_rows({"input_ids": ids})
    context = TreeContext(rows, find_layout(rows.keys, rows.offsets), ids.device)
    return context.unpack(run_unhooked(backbone, **context.inputs())[0])


def _distance(states: Tensor, expected: Tensor) -> Tensor:
    """[rows, tokens]."""
    return (states.float() - expected.float()).square().sum(2).sqrt().cpu()
