"""How the layers of real models' shapes are laid over the cache."""

from contextlib import suppress

import pytest
import torch

from kvgrove.blocks.limits import OutOfBlocksError
from kvgrove.engine.layout import Layout, Sizes
from kvgrove.engine.memory import KVCache
from kvgrove.models.layers import LayerSpec


def layer(heads, dim, window=None):
    return LayerSpec(heads, heads, dim, dim, window, False)


def every(period, depth, full, sliding):
    return [sliding if (index + 1) % period else full for index in range(depth)]


SHAPES = {
    "gemma 3 4B": every(6, 34, layer(4, 256), layer(4, 256, 1024)),
    "gemma 3 27B": every(6, 62, layer(16, 128), layer(16, 128, 1024)),
    "wider full layers": every(5, 15, layer(1, 512), layer(1, 256, 512)),
    "narrower full layers": every(6, 30, layer(2, 512), layer(8, 256, 1024)),
    "only windows": [layer(8, 128, 4096)] * 4,
}


def contexts_that_fit(layout, memory, length=2**15, chunk=8192):
    cache = layout.prefix_cache(Sizes(256, memory // layout.block_bytes(torch.bfloat16, 256)))
    count = 0
    with suppress(OutOfBlocksError):
        while sequence := cache.admit([count] * length):
            while room := cache.make_room(sequence, min(sequence.num_pending, chunk)):
                cache.commit(cache.batch([sequence], [room]))
            if sequence.num_pending:
                break
            count += 1
    return count


@pytest.mark.parametrize("name", ["gemma 3 4B", "gemma 3 27B"])
def test_four_times_as_many_long_contexts_fit(name):
    whole = Layout([each._replace(window=None) for each in SHAPES[name]], 2**17, 256)
    memory = 4 * whole.block_bytes(torch.bfloat16, 2**15)
    assert contexts_that_fit(whole, memory) == 4
    assert contexts_that_fit(Layout(SHAPES[name], 2**17, 256), memory) >= 4 * 4


@pytest.mark.parametrize("name", SHAPES)
def test_the_layers_of_a_table_do_not_overlap(name):
    layout = Layout(SHAPES[name], 2**17, 2)
    assert layout.windows
    cache = KVCache(layout, torch.float32, torch.device("cpu"), Sizes(2, layout.num_tables))
    parts = list(enumerate(zip([*cache.keys, *cache.values], layout.layers * 2, strict=True)))
    for number, (part, own) in parts:
        part[own.table - 1] = number
    assert all((part[own.table - 1] == number).all() for number, (part, own) in parts)


@pytest.mark.parametrize(
    ("layers", "max_len"),
    [(SHAPES["gemma 3 4B"], 2000), ([layer(4, 64)] * 6 + [layer(4, 64, 128)], 2**15)],
)
def test_windows_that_would_save_too_little_keep_one_table(layers, max_len):
    assert Layout(layers, max_len, 16).num_tables == 1
