"""The attention function that transformers' models call in place of their own.

The model sees one long row of packed tokens, with no cache and no mask. The step, an extra keyword
that the model hands down to each layer, knows which tokens belong together.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvgrove.cache_ops import reshape_and_cache_flash
from kvgrove.models.clone import clone

_NAME = "kvgrove"

Attend = Callable[..., Any]  # `attention` or `mla_attention`, with its plan filled in


class Step(NamedTuple):
    """What one forward pass over T tokens needs."""

    slots: Tensor  # [T]
    positions: Tensor  # [T], or [3, T] for M-RoPE
    layers: Iterator[tuple[Tensor, Tensor, Attend]]  # K cache, V cache, attention; in call order


def paged_shadow(model: nn.Module) -> Any:
    """A shadow of `model` whose forward pass takes `kvgrove_step`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _paged_attention)
    paged = clone(model, _NAME)
    keep_latents(paged)
    return paged


def keep_latents(model: nn.Module) -> None:
    """Stop latent attention from expanding its keys and values, so that latents are cached."""
    for module in model.modules():
        if hasattr(module, "expand_kv") and type(getattr(module, "kv_b_proj", None)) is nn.Linear:
            vars(module)["expand_kv"] = _as_they_are


def is_latent(module: nn.Module) -> bool:
    return vars(module).get("expand_kv") is _as_they_are


def _as_they_are(latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rotary


def _paged_attention(
    module: Any,
    query: Tensor,  # [1, heads, T, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kvgrove_step: Step,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    k_cache, v_cache, attend = next(kvgrove_step.layers)
    q, k, v = (each[0].transpose(0, 1) for each in (query, key, value))
    reshape_and_cache_flash(k, v, k_cache, v_cache, kvgrove_step.slots)
    options = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if not is_latent(module):
        return attend(q, k_cache, v_cache, **options)[None], None

    # The expansion is linear, so its key half moves onto the query and its value half to the end.
    expansion = module.kv_b_proj.weight.view(q.shape[1], -1, k.shape[2])
    plain = q.shape[2] - v.shape[2]
    q_latent = torch.einsum("thd,hdl->thl", q[..., :plain], expansion[:, :plain])
    mixed = attend(q_latent, q[..., plain:], k_cache[:, :, 0], v_cache[:, :, 0], **options)
    return torch.einsum("thl,hdl->thd", mixed, expansion[:, plain:])[None], None
