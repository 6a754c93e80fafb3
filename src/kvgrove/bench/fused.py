"""The benchmark of `rope_and_cache`, beside the calls that it replaces."""

from functools import partial

import torch
from torch import Tensor

from kvgrove.bench.measure import Bench, require_same
from kvgrove.bench.report import Row
from kvgrove.bench.rope import rounding_tolerance
from kvgrove.cache_ops import reshape_and_cache_flash
from kvgrove.rope.build import get_rope
from kvgrove.rope.fused import rope_and_cache

VARIANTS = ("rope, write", "norm, rope, write")
_MAX_POSITION = 32768
_EPS = 1e-6


def time_rope_and_cache(
    bench: Bench, variant: str, count: int, q_heads: int, kv_heads: int, dim: int, block_size: int
) -> Row:
    """The separate calls are PyTorch's RMSNorm, then kvgrove's own rotation and write."""
    rope = get_rope(dim, max_position=_MAX_POSITION)
    blocks = -(-count // block_size)
    positions, slots = bench.randint(_MAX_POSITION, count), bench.shuffled(blocks * block_size)
    slots = slots[:count]
    weight = bench.randn(dim) if "norm" in variant else None

    def inputs() -> tuple[Tensor, ...]:
        qkv = bench.randn(count, q_heads + 2 * kv_heads, dim)
        caches = bench.randn(2, blocks, block_size, kv_heads, dim)
        return *qkv.split([q_heads, kv_heads, kv_heads], 1), *caches

    def fused(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        return rope_and_cache(
            *(rope, positions, q, k, v, k_cache, v_cache, slots),
            q_norm_weight=weight,
            k_norm_weight=weight,
            eps=_EPS,
        )[0]

    def separate(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        if weight is not None:
            q, k = torch.rms_norm(q, [dim], weight, _EPS), torch.rms_norm(k, [dim], weight, _EPS)
        rope.forward_cuda(positions, q, k)
        reshape_and_cache_flash(k, v, k_cache, v_cache, slots)
        return q

    traffic = count * (2 * q_heads + 5 * kv_heads) * dim * bench.dtype.itemsize
    sets = bench.copies(inputs, traffic // 2)
    copies = [tensor.clone() for tensor in sets[0]]
    results = zip((fused(*sets[0]), *sets[0][3:]), (separate(*copies), *copies[3:]), strict=True)
    for got, expected in results:
        require_same("rope_and_cache", got, expected, rounding_tolerance(bench.dtype))

    figures = bench.measure([partial(fused, *each) for each in sets], traffic)
    apart = bench.measure([partial(separate, *each) for each in sets], traffic)
    return {
        "variant": variant,
        "num_tokens": count,
        **figures,
        "separate_us": apart["device_us"],
        "speedup": apart["device_us"] / figures["device_us"],
        "wall_speedup": apart["wall_us"] / figures["wall_us"],
    }
