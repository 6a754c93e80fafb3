import pytest
import torch

from kvgrove import cache_ops
from tests.cache.layouts import assert_same_bits, lay_out, random, writer

FORMATS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter, on NaN


@pytest.mark.parametrize("stored_as", [torch.float8_e4m3fn, torch.uint8])
def test_the_scale_divides_and_overflow_saturates(device, stored_as):
    key = torch.tensor([[[1, 896, 2000, -2000]]], dtype=torch.float16, device=device)
    caches = torch.zeros(2, 1, 1, 1, 4, dtype=torch.uint8, device=device).view(stored_as)
    scale, read = torch.tensor(2.0, device=device), key.new_zeros(2, 1, 1, 4)
    cache_ops.reshape_and_cache_flash(key, key, *caches, [0], "fp8", scale, 2)
    cache_ops.gather_cached_kv(*read, *caches, [0], "fp8", scale, 2)
    stored = caches.view(torch.float8_e4m3fn).float()
    assert stored.view(2, 4).tolist() == [[0.5, 448, 448, -448]] * 2
    assert read.view(2, 4).tolist() == [[1, 896, 896, -896]] * 2
    assert key.flatten().tolist() == [1, 896, 2000, -2000]


@pytest.mark.parametrize("name", FORMATS)
def test_every_float16_rounds_as_in_pytorch(device, name):
    key = torch.arange(-(2**15), 2**15).short().view(torch.float16).view(64, 1, 1024)
    largest = torch.finfo(FORMATS[name]).max
    caches = torch.zeros(2, 1, 64, 1, 1024, dtype=torch.uint8, device=device)
    cache_ops.reshape_and_cache_flash(*[key.to(device)] * 2, *caches, range(64), name, 1, 0.3)
    for cache, scale in zip(caches, (1, 0.3), strict=True):
        expected = (key.float() / scale).clamp(-largest, largest).to(FORMATS[name]).float()
        got = cache[0].cpu().view(FORMATS[name]).float()
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FORMATS)
def test_every_byte_is_read_as_in_pytorch(device, name):
    cache = torch.arange(256, device=device).byte().view(1, 1, 1, 256)
    read = torch.zeros(2, 1, 1, 256, dtype=torch.bfloat16, device=device)
    cache_ops.gather_cached_kv(*read, cache, cache, [0], name, None, 0.3)
    values = cache[0].cpu().view(FORMATS[name]).float()
    expected = torch.stack([values, values * 0.3]).bfloat16()
    torch.testing.assert_close(read.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["packed", "fused"])
def test_a_scale_for_each_head(device, layout):
    rows = random(2, 8, 3, 32, device=device)
    scales = torch.tensor([[0.01, 0.7], [0.1, 3.0], [1.0, 0.003]], device=device).T
    caches = lay_out(layout, *torch.zeros(2, 2, 4, 3, 32, dtype=torch.uint8, device=device))
    writer(layout)(*rows, *caches, range(8), "fp8", *scales)
    by_head = scales[:, None, :, None]
    stored = (rows.float() / by_head).clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_same_bits(caches, lay_out(layout, *stored.view(torch.uint8).view(2, 2, 4, 3, 32)))

    cache_ops.gather_cached_kv(*rows, *caches, range(8), "fp8", *scales)
    assert_same_bits([rows], [(stored.float() * by_head).half()])


def test_one_scale_serves_both_parts_of_mla(device):
    rows = torch.tensor([[2.0, 4, 6, 8, 10, 12]], device=device)
    cache, read = torch.zeros(1, 1, 6, device=device).to(torch.float8_e5m2), torch.zeros_like(rows)
    cache_ops.concat_and_cache_mla(*rows.split(4, 1), cache, [0], "fp8_e5m2", torch.tensor([2.0]))
    cache_ops.gather_cached_kv(*read.split(4, 1), cache, None, [0], "fp8_e5m2", 2.0)
    assert cache.float().flatten().tolist() == [1, 2, 3, 4, 5, 6]
    assert torch.equal(read, rows)


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_rows_that_are_already_fp8_are_copied(device, kv_cache_dtype):
    rows = random(2, 4, 1, 16, dtype=torch.float8_e4m3fn, device=device)
    caches = random(2, 1, 4, 1, 16, dtype=torch.float8_e4m3fn, device=device, seed=1)
    cache_ops.reshape_and_cache_flash(*rows, *caches, range(4), kv_cache_dtype, 2.0, 2.0)
    assert_same_bits([caches[:, 0]], [rows])


@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        (0, ValueError, "v_scale must be a positive number"),
        (float("nan"), ValueError, "v_scale must be finite"),
        ("2", TypeError, "v_scale must be a number"),
        (torch.tensor([1.0, -1.0]), ValueError, "v_scale must be a positive number"),
        (torch.ones(3), ValueError, r"one element or shape \[2\], got \[3\]"),
        (torch.ones(1).half(), TypeError, "v_scale must have dtype torch.float32"),
        (torch.ones(2, device="meta"), ValueError, "v_scale must be on device cpu"),
    ],
)
def test_bad_scales_write_nothing(scale, error, message):
    caches = torch.zeros(2, 1, 1, 2, 4, dtype=torch.uint8)
    with pytest.raises(error, match=message):
        cache_ops.reshape_and_cache_flash(*torch.ones(2, 1, 2, 4), *caches, [0], "fp8", 1, scale)
    assert not caches.any()
