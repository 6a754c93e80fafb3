"""Where each of a model's layers keeps what it remembers.

The KV cache is a list of tensors, and a block is one index into them all. With one block table,
each K and each V has a tensor to itself. Layers with a sliding window get further tables, so that
they can let go of blocks. Each table's layers are then laid over the same tensors, which lets any
block serve any table, and the memory follow the lengths of the sequences.
"""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch

from kvgrove.blocks.layered import LayeredCache
from kvgrove.blocks.windows import blocks_spanned
from kvgrove.models.layers import DeltaSpec, LayerSpec, Spec, StateSpec

_MOST_PADDING = 1.25  # what the tables may cost a sequence that is shorter than the window


class Place(NamedTuple):
    """Of a K or a V, within a block."""

    tensor: int
    offset: int  # in channels
    heads: int
    dim: int


class Layout:
    """`block_size` and `num_blocks` are as for `LLM`."""

    def __init__(
        self, specs: Sequence[Spec], max_len: int, block_size: int, num_blocks: int | None = None
    ) -> None:
        self.states = [each for each in specs if not isinstance(each, LayerSpec)]
        layers = [each for each in specs if isinstance(each, LayerSpec)]
        if not layers:
            raise ValueError("it has no attention layer")
        owners = {index: each for index, each in enumerate(layers) if each.source is None}
        self._channels = sum(prod(shape) for each in owners.values() for shape in _shapes_of(each))
        packing = _with_windows(owners, max_len)
        if not packing or not _pays(packing, self._channels, block_size, num_blocks):
            packing = _with_one_table(owners)
        self.shapes, self.windows, tables, places = packing
        self.has_full, self.num_tables = packing.has_full, packing.num_tables

        # For each attention layer, in call order. Those that are equal in `layers` share a plan.
        homes = [index if each.source is None else each.source for index, each in enumerate(layers)]
        self.places = [places[home] for home in homes]
        self.writes = [each.source is None for each in layers]
        self.layers = [
            each._replace(source=None, table=tables[home])
            for each, home in zip(layers, homes, strict=True)
        ]

    def block_bytes(self, dtype: torch.dtype, block_size: int) -> int:
        """Of a block in one table."""
        return block_size * sum(map(prod, self.shapes)) * dtype.itemsize

    def token_bytes(self, dtype: torch.dtype) -> int:
        """Of a token's KV in every layer, without the tables' padding."""
        return self._channels * dtype.itemsize

    def state_bytes(self, dtype: torch.dtype) -> int:
        return sum(prod(each) * state_dtype(each, dtype).itemsize for each in self.states)

    def prefix_cache(self, sizes: "Sizes") -> LayeredCache:
        return LayeredCache(
            sizes.num_blocks,
            sizes.block_size,
            num_host_blocks=sizes.num_host_blocks,
            windows=self.windows,
            has_full=self.has_full,
            num_states=sizes.num_states,
        )


class Sizes(NamedTuple):
    block_size: int
    num_blocks: int  # for all tables together
    num_host_blocks: int = 0
    num_states: int = 0


def state_dtype(spec: StateSpec, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if isinstance(spec, DeltaSpec) else dtype


class _Packing(NamedTuple):
    shapes: list[tuple[int, int]]  # heads and dim, of each tensor
    windows: list[int]  # of each table after the first
    tables: dict[int, int]  # by layer
    places: dict[int, tuple[Place, Place]]

    @property
    def has_full(self) -> bool:
        return 0 in self.tables.values()

    @property
    def num_tables(self) -> int:
        return self.has_full + len(self.windows)


def _pays(packing: _Packing, channels: int, block_size: int, num_blocks: int | None) -> bool:
    """Whether its padding is small, and leaves room for a sequence as long as one table would."""
    width = sum(map(prod, packing.shapes))
    if packing.num_tables * width > _MOST_PADDING * channels:
        return False
    blocks = num_blocks or 0
    held = sum(min(blocks, blocks_spanned(window, block_size)) for window in packing.windows)
    return (blocks * packing.has_full + held) * width <= blocks * channels


def _with_one_table(layers: dict[int, LayerSpec]) -> _Packing:
    keys, values = zip(*map(_shapes_of, layers.values()), strict=True)
    places = {
        index: (Place(order, 0, *keys[order]), Place(len(keys) + order, 0, *values[order]))
        for order, index in enumerate(layers)
    }
    return _Packing([*keys, *values], [], dict.fromkeys(layers, 0), places)


def _with_windows(layers: dict[int, LayerSpec], max_len: int) -> _Packing | None:
    """A block is as large as the full layers need. None if no layer has a short window."""
    by_window: dict[int, list[int]] = {0: []}
    for index, layer in layers.items():
        is_short = layer.window is not None and 2 * layer.window <= max_len
        by_window.setdefault((is_short and layer.window) or 0, []).append(index)
    if len(by_window) == 1:
        return None

    shapes = [_shapes_of(each) for each in layers.values()]
    widths = [max(map(prod, side)) for side in zip(*shapes, strict=True)]  # of K's, and of V's
    shelves = {window: _shelve(own, layers, widths) for window, own in by_window.items() if own}
    depth = len(next(iter(shelves.values())))  # pairs of tensors
    packing = _Packing([(1, width) for width in widths for _ in range(depth)], [], {}, {})
    for window, own in shelves.items():
        for number, shelf in enumerate(own):
            if window and number % depth == 0:
                packing.windows.append(window)
            used = Counter[int]()
            for index in shelf:
                tensors = (number % depth, depth + number % depth)
                sides = list(zip(tensors, _shapes_of(layers[index]), strict=True))
                k, v = (Place(tensor, used[tensor], *shape) for tensor, shape in sides)
                used.update({tensor: prod(shape) for tensor, shape in sides})
                packing.tables[index], packing.places[index] = len(packing.windows), (k, v)
    return packing


def _shelve(indices: list[int], layers: dict[int, LayerSpec], widths: list[int]) -> list[list[int]]:
    """Runs of layers whose K's fit side by side in one tensor, and whose V's in another."""
    shelves: list[list[int]] = []
    room = [0, 0]
    for index in indices:
        needs = [prod(shape) for shape in _shapes_of(layers[index])]
        if needs[0] > room[0] or needs[1] > room[1]:
            shelves.append([])
            room = widths
        shelves[-1].append(index)
        room = [room[0] - needs[0], room[1] - needs[1]]
    return shelves


def _shapes_of(layer: LayerSpec) -> tuple[tuple[int, int], tuple[int, int]]:
    return (layer.kv_heads, layer.k_dim), (layer.kv_heads, layer.v_dim)
