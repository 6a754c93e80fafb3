"""Gives the modules of a clone fused forwards, where no hook or patch would notice."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kvgrove.engine.context import ForwardContext
from kvgrove.engine.fusion import ops
from kvgrove.models.loading import unwrap
from kvgrove.models.patches import is_stock, patches_on
from kvgrove.rope.fused import rope_and_cache
from kvgrove.rope.module import RotaryEmbedding
from kvgrove.rope.rotation import Pairing


def _classes(kind: str, *families: str) -> set[str]:
    return {family + kind for family in families}


_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen2VL", "Qwen2_5_VL")
_DELTA = ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")
_ATTENTIONS = _classes("Attention", *_LLAMA_LIKE)
_ROTARIES = _classes("RotaryEmbedding", *_LLAMA_LIKE)
_BLOCKS = _classes("DecoderLayer", "Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2VL", "Qwen2_5_VL")
_MLPS = _classes("MLP", *_LLAMA_LIKE, *_DELTA, "DeepseekV2", "DeepseekV3")
_SILUS = {"SiLU", "SiLUActivation"}
_NORMS = _classes("RMSNorm", *_LLAMA_LIKE, "DeepseekV2", "DeepseekV3", "Phi3")
_CENTRED_NORMS = _classes("RMSNorm", *_DELTA, "Gemma", "Gemma2", "Gemma3")  # scale by 1 + weight
_GATED_NORMS = _classes("RMSNormGated", *_DELTA)


def fuse(clone: nn.Module) -> None:
    model = unwrap(clone)
    _fuse_blocks(model)
    for module in model.modules():
        if _is_swiglu(module):
            joinable = ops.are_joinable([module.gate_proj, module.up_proj])
            module.forward = partial(_feed_forward, module, joinable)
        elif _is_one_of(_CENTRED_NORMS, module):
            module.forward = partial(_normalize, module, module.eps, 1)
        elif _is_norm(module, model.dtype) or _is_gated_norm(module):
            module.forward = partial(_normalize, module, module.variance_epsilon, 0)


def _fuse_blocks(model: Any) -> None:
    """One launch from QKV to the cache, and none for a residual."""
    blocks = [each for each in model.modules() if _is_one_of(_ATTENTIONS, _attention_of(each))]
    rotaries = [each for each in model.modules() if _is_one_of(_ROTARIES, each)]
    if len(rotaries) != 1 or len(blocks) != model.config.get_text_config().num_hidden_layers:
        return
    if not all(is_stock(block) and _is_usual(block.self_attn) for block in blocks):
        return
    rope = _as_rope(rotaries[0], blocks[0].self_attn.head_dim, model.device)
    rotaries[0].forward = lambda *_, **__: None  # nothing reads its cosines any more
    for block in blocks:
        own, mlp = block.self_attn, getattr(block, "mlp", None)
        joinable = ops.are_joinable([own.q_proj, own.k_proj, own.v_proj])
        own.forward = partial(_rotate_and_attend, own, rope, joinable)
        if (
            _is_one_of(_BLOCKS, block)
            and _is_norm(block.post_attention_layernorm, model.dtype)
            and _is_swiglu(mlp)
            and all(ops.is_matrix(x) and x.bias is None for x in (own.o_proj, mlp.down_proj))
        ):
            joinable = ops.are_joinable([mlp.gate_proj, mlp.up_proj])
            block.forward = partial(_run_block, block, joinable)


def _is_one_of(classes: set[str], module: Any) -> bool:
    return type(module).__name__ in classes and is_stock(module)


def _attention_of(block: nn.Module) -> Any:
    return getattr(block, "self_attn", None)


def _is_norm(module: Any, dtype: torch.dtype) -> bool:
    return _is_one_of(_NORMS, module) and module.weight.dtype == dtype


def _is_gated_norm(module: Any) -> bool:
    return _is_one_of(_GATED_NORMS, module) and getattr(module, "activation", "silu") == "silu"


def _is_swiglu(module: Any) -> bool:
    return (
        _is_one_of(_MLPS, module)
        and _is_one_of(_SILUS, module.act_fn)
        and not any(map(patches_on, module.gate_proj.modules()))
    )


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


def _normalize(
    norm: Any, eps: float, offset: int, hidden_states: Tensor, gate: Tensor | None = None
) -> Tensor:
    return ops.rms_norm(hidden_states.contiguous(), norm.weight, eps, offset, gate=gate)


def _feed_forward(mlp: Any, joinable: bool, x: Tensor) -> Any:
    return mlp.down_proj(ops.swiglu(x, mlp.gate_proj, mlp.up_proj, joinable))


def _run_block(
    block: Any,
    joinable: bool,
    hidden_states: Tensor,  # [1, T, hidden]
    *_: Any,
    kvgrove_context: ForwardContext,
    **__: Any,
) -> Tensor:
    norm, mlp = block.post_attention_layernorm, block.mlp
    x: Tensor = block.self_attn(
        block.input_layernorm(hidden_states), kvgrove_context=kvgrove_context
    )[0]
    normalized = ops.rms_norm(x, norm.weight, norm.variance_epsilon, residual=hidden_states)
    inner = ops.swiglu(normalized, mlp.gate_proj, mlp.up_proj, joinable)
    x[0].addmm_(inner[0], mlp.down_proj.weight.T)
    return x


def _rotate_and_attend(
    own: Any,
    rope: RotaryEmbedding,
    joinable: bool,
    hidden_states: Tensor,  # [1, T, hidden]
    *,
    kvgrove_context: ForwardContext,
    **_: Any,
) -> tuple[Any, None]:
    """An attention module's own projections, around `rope_and_cache` and paged attention."""
    positions, layers, stored = kvgrove_context[:3]
    k_cache, v_cache, slots, _writes, attend = next(layers)
    shape = (hidden_states.shape[1], -1, own.head_dim)
    projected = ops.project_qkv(hidden_states, (own.q_proj, own.k_proj, own.v_proj), joinable)
    q, k, v = (each.view(shape) for each in projected)
    norms = {}
    if hasattr(own, "q_norm"):
        weights = {"q_norm_weight": own.q_norm.weight, "k_norm_weight": own.k_norm.weight}
        norms = {**weights, "eps": own.q_norm.variance_epsilon}
    rope_and_cache(rope, positions, q, k, v, k_cache, v_cache, slots, stored, **norms)
    return own.o_proj(attend(q, k_cache, v_cache, scale=own.scaling).flatten(1)[None]), None
