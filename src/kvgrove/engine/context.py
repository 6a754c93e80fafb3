"""What a model's attention layers are handed in one step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from kvgrove.cache_ops import reshape_and_cache_flash
from kvgrove.models.attention import is_latent

Attend = Callable[..., Any]  # `attention` or `mla_attention`, with its plan filled in


class ForwardContext(NamedTuple):
    """For T tokens. The layers come in call order, since a model may run a module twice."""

    slots: Tensor  # [T]
    positions: Tensor  # [T], or [3, T] for M-RoPE
    layers: Iterator[tuple[Tensor, Tensor, Attend]]  # K cache, V cache, attention
    kv_cache_dtype: str

    def attend(
        self, module: nn.Module, q: tuple[Tensor, ...], k: Tensor, v: Tensor, **options: Any
    ) -> Tensor:
        k_cache, v_cache, attend = next(self.layers)
        reshape_and_cache_flash(k, v, k_cache, v_cache, self.slots, self.kv_cache_dtype)
        if is_latent(module):
            k_cache, v_cache = k_cache[:, :, 0], v_cache[:, :, 0]
        out: Tensor = attend(*q, k_cache, v_cache, **options)
        return out
