import numpy as np
import pytest
import torch

from kvgrove import cache_ops
from tests.cache.layouts import LAYOUTS, assert_same_bits, lay_out, random, writer


def write_then_gather(device, layout, dtype, index_dtype, block_size, heads, dim):
    k, v = random(2, 5, block_size, heads, dim, dtype=dtype, device=device)
    caches = lay_out(layout, k, v)
    count = min(11, 5 * block_size)
    qkv = random(count, 3, heads, dim, dtype=dtype, device=device, seed=1)
    slots = torch.randperm(5 * block_size, generator=torch.Generator().manual_seed(0))[:count]
    slots = slots.to(device, index_dtype)

    writer(layout)(qkv[:, 1], qkv[:, 2], *caches, slots)
    k.view(-1, heads, dim)[slots], v.view(-1, heads, dim)[slots] = qkv[:, 1], qkv[:, 2]
    assert_same_bits(caches, lay_out(layout, k, v))

    read = qkv.clone()
    read[:, 1:] = torch.nan
    cache_ops.gather_cached_kv(read[:, 1], read[:, 2], *caches, slots)
    assert_same_bits([read], [qkv])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slices_of_a_fused_qkv_go_in_and_come_back(device, layout):
    write_then_gather(device, layout, torch.float16, torch.int32, 16, 2, 64)


@pytest.mark.parametrize(
    "case",
    [
        ("packed", torch.float32, torch.int64, 3, 5, 20),
        ("packed", torch.bfloat16, torch.int64, 1, 40, 128),
        ("fused", torch.bfloat16, torch.int64, 7, 3, 72),
        ("nhd", torch.float32, torch.int32, 1, 1, 4100),
    ],
)
def test_awkward_sizes(device, case):
    write_then_gather(device, *case)


def test_rows_may_be_flat_or_head_major_and_v_may_be_narrower(device):
    k_cache, v_cache = random(2, 4, 3, 16, device=device), random(2, 4, 3, 8, device=device)
    key, value = random(2, 48, device=device), random(3, 2, 8, device=device).transpose(0, 1)
    cache_ops.reshape_and_cache_flash(key, value, k_cache, v_cache, [6, 1])
    assert_same_bits([k_cache[[1, 0], [2, 1]].flatten(1), v_cache[[1, 0], [2, 1]]], [key, value])


@pytest.mark.parametrize("rows", [3, 4])
def test_padding_slots_and_extra_rows_are_not_written(device, rows):
    key = torch.tensor([1, torch.nan, 3, 4], device=device)[:rows, None, None].repeat(1, 1, 8)
    k_cache, v_cache = torch.full((2, 2, 4, 1, 8), 9.0, device=device)
    mla_cache = torch.full((2, 4, 16), 9.0, device=device)
    slots = torch.tensor([0, -1, 5], device=device)
    cache_ops.reshape_and_cache_flash(key, key, k_cache, v_cache, slots)
    cache_ops.concat_and_cache_mla(key[:, 0], key, mla_cache, slots)
    for cache in (k_cache, v_cache, mla_cache):
        assert cache.view(8, -1).T.unique(dim=0).tolist() == [[1, 9, 9, 9, 9, 3, 9, 9]]


def test_slots_out_of_range_on_the_device_touch_nothing(device, unchecked):
    memory = torch.zeros(2, 4, 4, 1, 8, device=device)
    k_cache, v_cache = memory[:, 1:3]
    key = torch.ones(5, 1, 8, device=device)
    slots = torch.tensor([8, -4, 2, 2**32 + 1, 2**62], device=device)
    cache_ops.reshape_and_cache_flash(key, key, k_cache, v_cache, slots)
    assert memory.sum() == memory[:, 1, 2].sum() == 16

    read = torch.full((2, 5, 1, 8), 7.0, device=device)
    cache_ops.gather_cached_kv(*read, k_cache, v_cache, slots)
    assert read.mean((0, 2, 3)).tolist() == [7, 7, 1, 7, 7]


@pytest.mark.parametrize("slots", [[0, 8], np.array([0, 8]), torch.tensor([0, 8])])
def test_slots_out_of_range_on_the_host_are_an_error(device, slots):
    caches, key = torch.zeros(2, 2, 4, 1, 8, device=device), torch.ones(2, 1, 8, device=device)
    for op in (cache_ops.reshape_and_cache_flash, cache_ops.gather_cached_kv):
        with pytest.raises(ValueError, match="below the cache's 8 slots, got 8"):
            op(key, key, *caches, slots)
    assert not caches.any()
    assert key.all()


def test_no_tokens(device):
    caches, key = torch.ones(2, 2, 4, 1, 8, device=device), torch.ones(0, 1, 8, device=device)
    cache_ops.reshape_and_cache_flash(key, key, *caches, [])
    cache_ops.gather_cached_kv(key, key, *caches, [])
    assert caches.all()


@pytest.mark.parametrize(("latent", "rotary"), [(512, 64), (256, 64), (512, 0)])
def test_mla_widths(device, latent, rotary):
    cache, rows = (
        random(3, 4, latent + rotary, device=device),
        random(3, 600, device=device, seed=1),
    )
    parts, expected = (rows[:, :latent], rows[:, latent : latent + rotary]), cache.clone()
    cache_ops.concat_and_cache_mla(*parts, cache, [11, 0, 1])
    expected.view(12, -1)[[11, 0, 1]] = rows[:, : latent + rotary]
    assert_same_bits([cache], [expected])

    for caches in ((cache, None), cache.split([latent, rotary], 2)):
        read = [torch.full_like(part, torch.nan) for part in parts]
        cache_ops.gather_cached_kv(*read, *caches, [11, 0, 1])
        assert_same_bits(read, parts)


def test_offsets_past_two_to_the_31(device, huge):
    cache = huge(131073, 16, 8, 128)
    cache[:2], cache[-1] = 0, 0
    key, read = cache.new_full((1, 8, 128), 7), cache.new_zeros((2, 1, 8, 128))
    slots = torch.tensor([131072 * 16], dtype=torch.int32, device=device)
    cache_ops.reshape_and_cache_flash(key, key, cache, cache, slots)
    cache_ops.gather_cached_kv(*read, cache, cache, slots)
    cache_ops.copy_blocks([cache], [], slots.new_tensor([[131072, 1]]))
    assert all((each == 7).all() for each in (cache[-1, 0], read, cache[1, 0]))
    assert not cache[0].any()

    mla = cache.view(-1)[: 3_728_272 * 576].view(-1, 16, 576)
    row = cache.new_full((1, 576), 5)
    cache_ops.concat_and_cache_mla(row[:, :512], row[:, 512:], mla, slots.new_tensor([3_728_271]))
    assert (mla[-1, -1] == 5).all()
    assert not cache[0].any()


ROWS, CACHE = torch.ones(2, 2, 8), torch.zeros(3, 4, 2, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": ROWS.half()}, TypeError, "value must have dtype torch.float16, got torch.float32"),
        ({"key": ROWS.half(), "value": ROWS.half()}, TypeError, "key must have the cache's dtype"),
        (
            {"key": ROWS[:, :1]},
            ValueError,
            r"key must have shape \[tokens, 2, 8\], got \[2, 1, 8\]",
        ),
        ({"value": ROWS[:1]}, ValueError, "value must have a row for each of 2 slots, got 1"),
        ({"value": ROWS.to("meta")}, ValueError, "value must be on device cpu, got meta"),
        ({"value": [1.0]}, TypeError, "value must be a torch.Tensor, got list"),
        ({"value_cache": CACHE[:2]}, ValueError, r"value_cache must have shape \[3, 4, 2, dim\]"),
        ({"value_cache": CACHE[:1].expand(3, 4, 2, 8)}, ValueError, "must not overlap"),
        ({"slot_mapping": torch.zeros(2)}, TypeError, "slot_mapping must have dtype torch.int64"),
        ({"slot_mapping": [0.5, 1]}, TypeError, "slot_mapping must be .* integers"),
        ({"slot_mapping": [[0, 1]]}, ValueError, r"slot_mapping must have shape \[tokens\]"),
        ({"kv_cache_dtype": "int8"}, ValueError, "kv_cache_dtype must be one of 'auto', 'fp8'"),
        ({"kv_cache_dtype": "fp8"}, TypeError, "needs a cache of dtype torch.float8_e4m3fn"),
    ],
)
def test_bad_arguments_write_nothing(change, error, message):
    caches = {"key_cache": CACHE.clone(), "value_cache": CACHE.clone()}
    arguments = {"key": ROWS, "value": ROWS, "slot_mapping": [0, 1], **caches}
    with pytest.raises(error, match=message):
        cache_ops.reshape_and_cache_flash(**arguments | change)
    assert not any(cache.any() for cache in caches.values())
