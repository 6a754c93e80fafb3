"""Fewer launches for the modules that are known to compute the usual thing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvgrove.engine.context import ForwardContext
from kvgrove.models.loading import unwrap
from kvgrove.models.patches import is_stock, patches_on
from kvgrove.rope.fused import rope_and_cache
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.rotation import Pairing

_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen2VL", "Qwen2_5_VL")
_ATTENTIONS = {f"{family}Attention" for family in _LLAMA_LIKE}
_ROTARIES = {f"{family}RotaryEmbedding" for family in _LLAMA_LIKE}
_NORMS = {f"{family}RMSNorm" for family in (*_LLAMA_LIKE, "DeepseekV2", "DeepseekV3", "Phi3")}


def fuse(clone: nn.Module) -> None:
    """One launch for each RMSNorm, and one from QKV to the cache, where no hook would notice."""
    model = unwrap(clone)
    blocks = [each for each in model.modules() if _is_one_of(_ATTENTIONS, _attention_of(each))]
    rotaries = [each for each in model.modules() if _is_one_of(_ROTARIES, each)]
    if len(rotaries) == 1 and len(blocks) == model.config.get_text_config().num_hidden_layers:
        attentions = [_attention_of(block) for block in blocks]
        if all(map(is_stock, blocks)) and all(map(_is_usual, attentions)):
            rope = _as_rope(rotaries[0], attentions[0].head_dim, model.device)
            rotaries[0].forward = lambda *_, **__: None  # nothing reads its cosines any more
            for attention in attentions:
                attention.forward = partial(_rotate_and_attend, attention, rope)
    for norm in model.modules():
        if _is_one_of(_NORMS, norm) and norm.weight.dtype == model.dtype:
            norm.forward = partial(_normalize, norm)


def _is_one_of(classes: set[str], module: Any) -> bool:
    return type(module).__name__ in classes and is_stock(module)


def _attention_of(block: nn.Module) -> Any:
    return getattr(block, "self_attn", None)


def _is_usual(attention: Any) -> bool:
    """The fused kernel takes the place of the norms, and rotates the projections' own output."""
    norms = [getattr(attention, name) for name in ("q_norm", "k_norm") if hasattr(attention, name)]
    return (
        not any(map(patches_on, (attention.q_proj, attention.k_proj)))
        and all(_is_one_of(_NORMS, norm) for norm in norms)
        and len({norm.variance_epsilon for norm in norms}) < 2
    )


def _as_rope(rotary: Any, head_dim: int, device: torch.device) -> RotaryEmbedding:
    """With the module's frequencies and not its config's, since a cast or an edit changes them."""
    sections = rotary.config.rope_parameters.get("mrope_section")
    sections = getattr(rotary, "mrope_section", sections)
    start = torch.zeros((3, 1, 1) if sections else (1, 1), device=device)
    rotary(start, start.long())  # dynamic scaling goes back to the frequencies of a short row
    frequencies = rotary.inv_freq.float().cpu()
    waves = torch.stack([frequencies, torch.full_like(frequencies, rotary.attention_scaling)])
    _, height, width = sections or (0, 0, 0)
    pairing = Pairing(head_dim, len(frequencies), True, bool(sections), height, width)
    return RotaryEmbedding(pairing, waves, None, sections, cache_rows=0, cache_dtype=None)


def _normalize(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    return nn.functional.rms_norm(hidden_states, weight.shape, weight, norm.variance_epsilon)


def _rotate_and_attend(
    own: Any,
    rope: RotaryEmbedding,
    hidden_states: Tensor,  # [1, T, hidden]
    *,
    kvgrove_context: ForwardContext,
    **_: Any,
) -> tuple[Any, None]:
    """An attention module's own projections, around `rope_and_cache` and paged attention."""
    positions, layers, stored = kvgrove_context[:3]
    k_cache, v_cache, slots, _writes, attend = next(layers)
    shape = (hidden_states.shape[1], -1, own.head_dim)
    q, k, v = (each(hidden_states).view(shape) for each in (own.q_proj, own.k_proj, own.v_proj))
    norms = {}
    if hasattr(own, "q_norm"):
        weights = {"q_norm_weight": own.q_norm.weight, "k_norm_weight": own.k_norm.weight}
        norms = {**weights, "eps": own.q_norm.variance_epsilon}
    rope_and_cache(rope, positions, q, k, v, k_cache, v_cache, slots, stored, **norms)
    return own.o_proj(attend(q, k_cache, v_cache, scale=own.scaling).flatten(1)[None]), None
