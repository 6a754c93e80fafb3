"""Fewer launches for the modules that are known to compute the usual thing."""

from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from kvgrove.engine.seam import Step
from kvgrove.rope.config import rope_from_config
from kvgrove.rope.fused import rope_and_cache
from kvgrove.rope.module import RotaryEmbedding

_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen2VL", "Qwen2_5_VL")
_ATTENTIONS = {f"{family}Attention" for family in _LLAMA_LIKE}
_ROTARIES = {f"{family}RotaryEmbedding" for family in _LLAMA_LIKE}
_NORMS = {f"{family}RMSNorm" for family in (*_LLAMA_LIKE, "DeepseekV2", "DeepseekV3", "Phi3")}


def fuse(model: Any, max_model_len: int) -> None:
    """Rewire a shadow of a model: one launch for each RMSNorm, and one from QKV to the cache."""
    rope = None
    if _named(model, _ATTENTIONS):
        with suppress(ValueError):  # then the model goes on rotating for itself
            rope = rope_from_config(model.config, max_model_len=max_model_len)
    for name, norm in _named(model, _NORMS):
        if norm.weight.dtype == model.dtype:
            fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon, device="meta")
            fused._parameters = norm._parameters
            model.set_submodule(name, fused)
    if rope is not None:
        for name, attention in _named(model, _ATTENTIONS):
            model.set_submodule(name, _RotateAndAttend(attention, rope))
        for name, _ in _named(model, _ROTARIES):
            model.set_submodule(name, _NoTable())


def _named(model: nn.Module, classes: set[str]) -> list[tuple[str, Any]]:
    return [
        (name, module)
        for name, module in model.named_modules()
        if type(module).__name__ in classes and type(module).__module__.startswith("transformers.")
    ]


class _RotateAndAttend(nn.Module):
    """An attention module's own projections, around `rope_and_cache` and paged attention."""

    def __init__(self, attention: Any, rope: RotaryEmbedding) -> None:
        super().__init__()
        self.attention: Any = attention
        self.rope = rope

    def forward(self, hidden_states: Tensor, *, kvgrove_step: Step, **_: Any) -> tuple[Any, None]:
        own, (slots, positions, layers) = self.attention, kvgrove_step
        k_cache, v_cache, attend = next(layers)
        tokens = hidden_states[0]
        shape = (len(tokens), -1, own.head_dim)
        q, k, v = (project(tokens).view(shape) for project in (own.q_proj, own.k_proj, own.v_proj))
        norms = {}
        if hasattr(own, "q_norm"):
            weights = {"q_norm_weight": own.q_norm.weight, "k_norm_weight": own.k_norm.weight}
            norms = {**weights, "eps": own.config.rms_norm_eps}
        rope_and_cache(self.rope, positions, q, k, v, k_cache, v_cache, slots, **norms)
        return own.o_proj(attend(q, k_cache, v_cache, scale=own.scaling).flatten(1))[None], None


class _NoTable(nn.Module):
    """Stands in for the model's cosines and sines, which nothing reads any more."""

    def forward(self, *_: Any, **__: Any) -> None:
        return None
