"""Caches in every layout, built from the layouts' definitions and not from kvgrove's strides."""

import torch

from kvgrove import cache_ops

LAYOUTS = ["packed", "nhd", "hnd", "stacked", "fused"]


def random(*shape, dtype=torch.float16, device="cpu", seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(dtype).to(device)


def lay_out(layout, k, v):
    """Copies of dense K and V, [blocks, block_size, heads, dim], as the ops take that layout."""
    if layout == "packed":
        x = 16 // k.itemsize
        packed = k.unflatten(3, (-1, x)).permute(0, 2, 3, 1, 4)
        return packed.contiguous(), v.permute(0, 2, 3, 1).contiguous()
    if layout == "hnd":
        return tuple(each.transpose(1, 2).contiguous().transpose(1, 2) for each in (k, v))
    if layout == "stacked":
        return torch.stack([k, v], 1).unbind(1)
    if layout == "fused":
        both = torch.cat([k, v], 3).transpose(1, 2).contiguous().transpose(1, 2)
        return both.chunk(2, 3)
    return k.clone(), v.clone()


def writer(layout):
    return cache_ops.reshape_and_cache if layout == "packed" else cache_ops.reshape_and_cache_flash


def assert_same_bits(got, expected):
    for one, other in zip(got, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert torch.equal(
            *(t.cpu().flatten().contiguous().view(torch.uint8) for t in (one, other))
        )
