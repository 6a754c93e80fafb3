import pytest
import torch

from kvgrove import cache_ops
from tests.cache.layouts import LAYOUTS, assert_same_bits, lay_out, random


def on_host(tensor):
    """A host copy, pinned if `tensor` is on a GPU."""
    return tensor.cpu().pin_memory() if tensor.is_cuda else tensor.clone()


def finish(device):
    if device.type == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_copy_in_every_layer(device, layout):
    model = random(3, 2, 6, 16, 3, 96, device=device)
    layers = [lay_out(layout, k, v) for k, v in model]
    pairs = torch.tensor([[3, 0], [3, 5], [1, 2]], device=device)
    cache_ops.copy_blocks([k for k, _ in layers], [v for _, v in layers], pairs)
    for layer, (k, v) in zip(layers, model[:, :, [3, 1, 1, 3, 4, 3]], strict=True):
        assert_same_bits(layer, lay_out(layout, k, v))


@pytest.mark.parametrize("mapping", [{0: [1, 2]}, [(0, 1), (0, 2), (0, 2), (3, 3)]])
def test_copy_takes_layers_that_differ_and_no_v(device, mapping):
    unaligned = random(29, device=device)[1:].view(4, 7)
    layers = [unaligned, random(5, 2, 3, dtype=torch.float8_e4m3fn, device=device)]
    expected = [layer.float()[[0, 0, 0, *range(3, len(layer))]] for layer in layers]
    cache_ops.copy_blocks(layers, [], mapping)
    assert_same_bits([layer.float() for layer in layers], expected)


def test_copying_k_leaves_the_v_between_its_rows_alone(device):
    k, v = random(2, 4, 16, 2, 64, device=device)
    k_cache, v_cache = lay_out("fused", k, v)
    cache_ops.copy_blocks([k_cache], [], [(3, 1)])
    assert_same_bits([k_cache, v_cache], [k[[0, 3, 2, 3]], v])


def test_nothing_to_copy(device):
    cache = torch.arange(4.0, device=device)
    cache_ops.copy_blocks([], [], [(0, 1)])
    cache_ops.copy_blocks([cache], [cache], {})
    cache_ops.swap_blocks(-cache, cache, [])
    assert cache.tolist() == [0, 1, 2, 3]


def test_ids_out_of_range_on_the_device_are_skipped(device, unchecked):
    memory = torch.arange(6.0, device=device)
    pairs = torch.tensor([[0, 4], [-1, 0], [4, 1], [1, -1], [2**32, 1], [3, 2]], device=device)
    cache_ops.copy_blocks([memory[1:5]], [], pairs)
    assert memory.tolist() == [0, 1, 2, 4, 4, 5]
    cache_ops.swap_blocks(torch.full_like(memory, 9)[1:5], memory[1:5], pairs)
    assert memory.tolist() == [0, 1, 2, 9, 4, 5]


@pytest.mark.parametrize("side_stream", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("pinned", [True, False])
def test_swap_out_and_back(device, side_stream, pinned):
    cache = torch.arange(4.0, device=device)[:, None].repeat(1, 16)
    host = on_host(cache * 0 - 1) if pinned else torch.full((4, 16), -1.0)
    finish(device)
    stream = torch.cuda.Stream() if side_stream else None
    with torch.cuda.stream(stream):
        cache_ops.swap_blocks(cache, host, torch.tensor([[0, 2], [3, 1]]))
        cache.fill_(9)
        cache_ops.swap_blocks(host, cache, {2: 0, 1: 3})
    finish(device)
    assert host.mean(1).tolist() == [-1, 3, 0, -1]
    assert cache.mean(1).tolist() == [0, 9, 9, 3]


def test_swap_of_60000_small_blocks(device):
    cache = random(60_000, 32, device=device)
    host, order = on_host(cache * 0), torch.arange(60_000) * 7919 % 60_000
    cache_ops.swap_blocks(cache, host, torch.stack([order, torch.arange(60_000)], 1))
    finish(device)
    assert torch.equal(host, cache.cpu()[order])


@pytest.mark.parametrize("layout", ["stacked", "fused"])
def test_swap_between_different_strides(device, layout):
    k, v = random(2, 4, 16, 2, 64, device=device)
    caches, host = lay_out(layout, k, v), on_host(k[:2] * 0)
    cache_ops.swap_blocks(caches[0], host, [(3, 0), (1, 1)])
    cache_ops.swap_blocks(host, caches[1], block_mapping=[(0, 2)])
    finish(device)
    v[2] = k[3]
    assert_same_bits([host, *caches], [k[[3, 1]], k, v])


def test_swap_with_a_block_size_in_bytes(device):
    source, target = torch.arange(8.0, device=device), torch.zeros(2, 3, device=device)
    cache_ops.swap_blocks(source, target, 8, torch.tensor([[3, 1]]))
    assert target.flatten().tolist() == [0, 0, 6, 7, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: ([c], [], [(0, 1), (0, 4)]), ValueError, r"to blocks 0 to 3, got \(0, 4\)"),
        (lambda c: ([c], [], [(-1, 1)]), ValueError, r"got \(-1, 1\)"),
        (lambda c: ([c], [], [(0, 1), (2, 1)]), ValueError, "block 1 one source, got 0 and 2"),
        (lambda c: ([c], [], [(0, 1), (1, 2)]), ValueError, "both source and destination, got 1"),
        (lambda c: ([c], [], [(0, 1, 2)]), ValueError, r"shape \[pairs, 2\]"),
        (lambda c: ([c], [], [(0, 1), (2,)]), ValueError, "rows of equal length"),
        (lambda c: ([c], [c, c], [(0, 1)]), ValueError, "value_caches must be empty or have 1"),
        (lambda c: ([c], [None], [(0, 1)]), TypeError, r"value_caches\[0\] must be a torch.Tensor"),
        (lambda c: ([c, c.to("meta")], [], [(0, 1)]), ValueError, r"key_caches\[1\] must be on"),
        (lambda c: (c, [], [(0, 1)]), TypeError, "key_caches must be a list"),
    ],
)
def test_bad_copies_write_nothing(call, error, message):
    cache = torch.arange(4.0)
    with pytest.raises(error, match=message):
        cache_ops.copy_blocks(*call(cache))
    assert cache.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("source", "rest", "error", "message"),
    [
        (torch.ones(4, 3), [{0: 1}], ValueError, r"blocks of shape \[3\], as src has, got \[2\]"),
        (torch.ones(4, 2).half(), [{0: 1}], TypeError, "dst must have the dtype of src"),
        (torch.ones(9, 2), [{0: 1, 8: 4}], ValueError, "blocks 0 to 8 to blocks 0 to 3"),
        (torch.ones(4, 2), [12, {0: 1}], ValueError, "src must be contiguous and hold whole"),
        (torch.ones(4, 2), [torch.tensor(8), {0: 1}], TypeError, "integer, got a tensor"),
        (torch.ones(4, 2), [], TypeError, "block_mapping must be"),
    ],
)
def test_bad_swaps_write_nothing(source, rest, error, message):
    target = torch.zeros(4, 2)
    with pytest.raises(error, match=message):
        cache_ops.swap_blocks(source, target, *rest)
    assert not target.any()


@pytest.mark.gpu
def test_a_pinned_source_may_be_freed_before_its_swap_runs():
    cache, pairs = torch.zeros(4, 1024, device="cuda"), torch.tensor([[1, 2]], device="cuda")
    for value in (1.0, 2.0):  # the first round compiles, and fills PyTorch's pool of pinned memory
        torch.cuda._sleep(10**8)
        cache_ops.swap_blocks(torch.full((4, 1024), value).pin_memory(), cache, pairs)
        torch.full((4, 1024), -1.0).pin_memory()
        assert (cache[2] == value).all()
