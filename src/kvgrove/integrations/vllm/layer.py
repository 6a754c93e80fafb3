"""One layer's part of a step, with the signatures of vLLM's `AttentionImpl`. It needs no vLLM."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgrove.attn.ops import attention
from kvgrove.attn.plan.plan import Plan
from kvgrove.cache.fp8 import FORMATS
from kvgrove.cache.tokens import reshape_and_cache_flash
from kvgrove.integrations.vllm.refusals import OTHER_CACHE_DTYPE, unsupported

CACHE_DTYPES = ["auto", "float16", "bfloat16", *FORMATS]


class PlanShape(NamedTuple):
    """What layers must have in common to use one plan. The heads are those of one rank."""

    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    window: int | None


class Rows(NamedTuple):
    """What a step was planned from: views of vLLM's buffers, which a drafter advances in place."""

    table: Tensor
    seq_lens: Tensor
    starts: Tensor  # of each row's queries, and their end


class SpanPlans(NamedTuple):
    """For the queries that see ahead to the end of an image: see `spans.py`."""

    plans: dict[PlanShape, Plan]
    tokens: Tensor


@dataclass  # vLLM's wrappers copy its fields, and add their own
class PlanMetadata:
    plans: dict[PlanShape, Plan]
    rows: Rows
    causal: bool
    # By this name, vLLM 0.35's Gemma 4 finds and clears it for the layers that stay causal.
    mm_prefix_range: SpanPlans | None = None


class AttentionLayer:
    """Writes to and attends over vLLM's cache, [blocks, kv_heads, block_size, k_dim + v_dim]."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,  # vLLM then skips the write
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if alibi_slopes is not None:
            raise unsupported("ALiBi")
        if attn_type != "decoder":
            raise unsupported(f"{attn_type} attention")
        if kv_cache_dtype not in CACHE_DTYPES:
            raise unsupported(f"the cache dtype {kv_cache_dtype}", OTHER_CACHE_DTYPE)
        if others:
            raise unsupported(", ".join(others))
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or None  # to vLLM, 0 means no cap
        self.sinks = sinks
        self.shape = PlanShape(num_heads, self.num_kv_heads, head_size, sliding_window)
        self._fp8 = FORMATS.get(kv_cache_dtype)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        encoding = self.kv_cache_dtype if self._fp8 else "auto"
        k_cache, v_cache = self._split(kv_cache)
        scales = self._scales(layer)
        reshape_and_cache_flash(key, value, k_cache, v_cache, slot_mapping, encoding, *scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: PlanMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """Attend after the write. Tokens that only pad the batch to a graph's size give 0."""
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("fused output quantization")
        if attn_metadata is None:  # vLLM is measuring memory, and has no cache yet
            return output.zero_()
        caches, (k_scale, v_scale) = self._split(kv_cache), self._scales(layer)
        attend = partial(
            attention,
            scale=self.scale,
            softcap=self.logits_soft_cap,
            sinks=self.sinks,
            k_scale=k_scale,
            v_scale=v_scale,
        )
        attend(query, *caches, attn_metadata.plans[self.shape], out=output)
        if (spans := attn_metadata.mm_prefix_range) and layer.use_mm_prefix:
            output[spans.tokens] = attend(query[spans.tokens], *caches, spans.plans[self.shape])
        return output

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """K and V. Keeping these views would keep alive the trial caches that vLLM discards."""
        if self._fp8:
            kv_cache = kv_cache.view(self._fp8)
        k_cache, v_cache = torch.tensor_split(kv_cache.transpose(1, 2), (self.head_size,), -1)
        return k_cache, v_cache

    def _scales(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        """Despite their underscores, both belong to the protocol of vLLM's own layer."""
        return (layer._k_scale, layer._v_scale) if self._fp8 else (None, None)
