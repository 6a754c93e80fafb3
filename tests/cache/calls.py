"""A typical call of each op, for the tests that every op must pass."""

from functools import partial

import torch

import kvgrove as kg
from kvgrove.compat import flashinfer
from tests.cache.layouts import lay_out, random

OPS = (
    *("write", "gather", "packed write", "packed gather", "fp8 write", "fp8 gather", "mla write"),
    *("append", "mla append", "copy", "swap", "mrope", "gptj", "fused", "fp8 fused"),
)


def typical_call(op, device, seed=0, tokens=5):
    """The call, on fresh tensors, and all the tensors that it may change."""

    def floats(*shape):
        return random(*shape, dtype=torch.bfloat16, device=device, seed=seed)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    qkv, kv = floats(tokens, 36, 128), floats(4, 2, 64, 4, 128)
    q, k, v = qkv.split([28, 4, 4], 1)
    rows, mla = floats(tokens, 576), floats(4, 64, 576)
    parts = rows.split(512, 1)
    packed = lay_out("packed", *kv.unbind(1))
    fp8 = kv.to(torch.float8_e4m3fn)
    scales = ("fp8", floats(4).float().abs() + 0.1, 0.5)
    slots, pairs = ints(*range(seed, seed + tokens)), ints((seed % 2, 2))
    at, table = (slots * 0, slots), (ints(3, 0, 1, 2), ints(0, 4), ints(64))
    positions = torch.stack([slots, 2 * slots, 3 * slots]).long()
    mrope = kg.get_rope(128, max_position=64, rope_parameters={"mrope_section": [16, 24, 24]})
    norm = {"q_norm_weight": floats(128), "k_norm_weight": -floats(128)}
    ops, fused = kg.cache_ops, partial(kg.rope_and_cache, mrope, positions, q, k, v, **norm)
    calls = {
        "write": partial(ops.reshape_and_cache_flash, k, v, *kv.unbind(1), slots),
        "gather": partial(ops.gather_cached_kv, k, v, *kv.unbind(1), slots),
        "packed write": partial(ops.reshape_and_cache, k, v, *packed, slots),
        "packed gather": partial(ops.gather_cached_kv, k, v, *packed, slots),
        "fp8 write": partial(ops.reshape_and_cache_flash, k, v, *fp8.unbind(1), slots, *scales),
        "fp8 gather": partial(ops.gather_cached_kv, k, v, *fp8.unbind(1), slots, *scales),
        "mla write": partial(ops.concat_and_cache_mla, *parts, mla, slots),
        "append": partial(flashinfer.append_paged_kv_cache, k, v, *at, kv, *table),
        "mla append": partial(
            flashinfer.append_paged_mla_kv_cache, *parts, *at, *mla.split(512, 2), *table
        ),
        "copy": partial(ops.copy_blocks, [kv[:, 0]], [kv[:, 1]], pairs),
        "swap": partial(ops.swap_blocks, *kv.unbind(1), pairs),
        "mrope": partial(mrope, positions, q, k),
        "gptj": partial(kg.get_rope(128, 64, 64, 1e4, False), slots, q),
        "fused": partial(fused, *kv.unbind(1), slots),
        "fp8 fused": partial(fused, *fp8.unbind(1), slots, *scales),
    }
    return calls[op], [qkv, kv, mla, fp8, *packed]
