"""What a model's layers are handed in one step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from kvgrove.cache_ops import reshape_and_cache_flash
from kvgrove.engine.states.step import StateStep
from kvgrove.models.attention import is_latent

Attend = Callable[..., Any]  # `attention` or `mla_attention`, with its plan filled in


class ForwardContext(NamedTuple):
    """For T tokens. The layers come in call order, since a model may run a module twice."""

    positions: Tensor  # [T], or [3, T] for M-RoPE
    # K cache, V cache, slots [T], whether it writes to them (or an earlier layer has), attention
    layers: Iterator[tuple[Tensor, Tensor, Tensor, bool, Attend]]
    kv_cache_dtype: str
    states: Iterator[tuple[StateStep, Tensor]]  # for each convolution and each delta rule

    def attend(
        self, module: nn.Module, q: tuple[Tensor, ...], k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        k_cache, v_cache, slots, writes, attend = next(self.layers)
        if writes:
            reshape_and_cache_flash(k, v, k_cache, v_cache, slots, self.kv_cache_dtype)
        if is_latent(module):
            k_cache, v_cache = k_cache[:, :, 0], v_cache[:, :, 0]
        out: Tensor = attend(*q, k_cache, v_cache, **options)
        return out

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool = False
    ) -> Tensor:
        step, states = next(self.states)
        return step.convolve(states, x, weight, bias, silu)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        step, states = next(self.states)
        return step.delta_rule(states, q, k, v, g, beta)
