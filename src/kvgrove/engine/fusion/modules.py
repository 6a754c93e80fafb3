"""Finds the modules of a clone that can have a fused forward, where no hook would notice."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from kvgrove.engine.fusion import forwards, ops
from kvgrove.engine.fusion.forwards import Norm
from kvgrove.models.loading import unwrap
from kvgrove.models.patches import is_stock, is_unwatched
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.rotation import Pairing

Fused = dict[nn.Module, Callable[..., Any]]


def _classes(kind: str, *families: str) -> set[str]:
    return {family + kind for family in families}


_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen2VL", "Qwen2_5_VL")
_QWEN3_5 = ("Qwen3_5", "Qwen3_5Moe")
_HYBRIDS = (*_QWEN3_5, "Qwen3Next")
_BLOCKS = _classes("DecoderLayer", *_LLAMA_LIKE, *_HYBRIDS)
_GATED_ATTENTIONS = _classes("Attention", *_HYBRIDS)  # each head of q_proj has a gate after it
_ATTENTIONS = _classes("Attention", *_LLAMA_LIKE) | _GATED_ATTENTIONS
_DELTA_NETS = _classes("GatedDeltaNet", *_QWEN3_5)
_INTERLEAVED_ROTARIES = _classes("TextRotaryEmbedding", *_QWEN3_5)
_ROTARIES = _classes("RotaryEmbedding", *_LLAMA_LIKE, "Qwen3Next") | _INTERLEAVED_ROTARIES
_MLPS = _classes("MLP", *_LLAMA_LIKE, *_HYBRIDS, "DeepseekV2", "DeepseekV3")
_SILUS = {"SiLU", "SiLUActivation"}
_NORMS = _classes("RMSNorm", *_LLAMA_LIKE, "DeepseekV2", "DeepseekV3", "Phi3")
_CENTRED_NORMS = _classes("RMSNorm", *_HYBRIDS, "Gemma", "Gemma2", "Gemma3")
_GATED_NORMS = _classes("RMSNormGated", *_HYBRIDS)


def fuse(clone: nn.Module) -> None:
    model = unwrap(clone)
    blocks = [each for each in model.modules() if _is_one_of(_BLOCKS, each)]
    fused = _attentions(model, blocks)
    for module in model.modules():
        if norm := _as_norm(module, model.dtype):
            fused[module] = partial(forwards.normalize, norm)
        elif _is_swiglu(module):
            fused[module] = partial(forwards.feed_forward, module, ops.swiglu_of(module))
        elif _is_delta_net(module):
            inputs = ops.Projections(module.in_proj_qkv, module.in_proj_z)
            fused[module] = partial(forwards.delta_net, module, inputs, ops.DeltaGates(module))
    fused |= {block: forward for block in blocks if (forward := _block(block, fused, model.dtype))}
    for module, forward in fused.items():
        module.forward = forward


def _attentions(model: Any, blocks: list[Any]) -> Fused:
    """All of them or none, since they leave the rotary embedding with nothing to do."""
    attentions = [block.self_attn for block in blocks if hasattr(block, "self_attn")]
    rotaries = [each for each in model.modules() if _is_one_of(_ROTARIES, each)]
    is_whole = len(blocks) == model.config.get_text_config().num_hidden_layers
    if len(rotaries) != 1 or not is_whole or not all(map(_is_usual, attentions)):
        return {}
    rope = _as_rope(rotaries[0], attentions[0].head_dim, model.device)
    fused: Fused = {rotaries[0]: lambda *_, **__: None}
    for own in attentions:
        qkv = ops.Projections(own.q_proj, own.k_proj, own.v_proj)
        is_gated = type(own).__name__ in _GATED_ATTENTIONS
        fused[own] = forwards.Attention(own, qkv, _head_norms(own), rope, is_gated)
    return fused


def _block(block: Any, fused: Fused, dtype: torch.dtype) -> Callable[..., Any] | None:
    """It adds in place, so no hook may keep what its mixer or its MLP returns."""
    mixer = getattr(block, "self_attn", None) or block.linear_attn
    norm, mlp = _as_norm(block.post_attention_layernorm, dtype), block.mlp
    if not (norm and mixer in fused and mlp in fused):
        return None
    last = getattr(mixer, "o_proj", None) or mixer.out_proj
    if not all(ops.is_matrix(each) and each.bias is None for each in (last, mlp.down_proj)):
        return None
    return partial(forwards.run_block, block, mixer, norm, ops.swiglu_of(mlp))


def _is_one_of(classes: set[str], module: Any) -> bool:
    return type(module).__name__ in classes and is_stock(module)


def _as_norm(module: Any, dtype: torch.dtype | None = None) -> Norm | None:
    """With `dtype`, only if it returns that."""
    if _is_one_of(_CENTRED_NORMS, module):
        return Norm(module, module.eps, offset=1)
    is_plain = _is_one_of(_NORMS, module) and dtype in (None, module.weight.dtype)
    is_gated = _is_one_of(_GATED_NORMS, module) and getattr(module, "activation", "silu") == "silu"
    return Norm(module, module.variance_epsilon) if is_plain or is_gated else None


def _head_norms(attention: Any) -> list[Any]:
    return [_as_norm(getattr(attention, x)) for x in ("q_norm", "k_norm") if hasattr(attention, x)]


def _is_swiglu(module: Any) -> bool:
    return (
        _is_one_of(_MLPS, module)
        and _is_one_of(_SILUS, module.act_fn)
        and all(map(is_unwatched, (module.gate_proj, module.up_proj)))
    )


def _is_delta_net(module: Any) -> bool:
    return (
        _is_one_of(_DELTA_NETS, module) and module.activation == "silu" and is_stock(module.conv1d)
    )


def _is_usual(attention: Any) -> bool:
    """The fused kernel takes the place of the norms, and rotates the projections' own output."""
    if not _is_one_of(_ATTENTIONS, attention):
        return False
    norms, projections = _head_norms(attention), (attention.q_proj, attention.k_proj)
    return all(norms) and len({x.eps for x in norms}) < 2 and all(map(is_unwatched, projections))


def _as_rope(rotary: Any, head_dim: int, device: torch.device) -> RotaryEmbedding:
    """With the module's frequencies and not its config's, since a cast or an edit changes them."""
    sections = rotary.config.rope_parameters.get("mrope_section")
    sections = getattr(rotary, "mrope_section", sections)
    start = torch.zeros((3, 1, 1) if sections else (1, 1), device=device)
    rotary(start, start.long())  # dynamic scaling goes back to the frequencies of a short row
    frequencies = rotary.inv_freq.float().cpu()
    waves = torch.stack([frequencies, torch.full_like(frequencies, rotary.attention_scaling)])
    _, height, width = sections or (0, 0, 0)
    interleaved = type(rotary).__name__ in _INTERLEAVED_ROTARIES
    pairing = Pairing(head_dim, len(frequencies), True, bool(sections), height, width, interleaved)
    return RotaryEmbedding(pairing, waves, None, sections, cache_rows=0, cache_dtype=None)
