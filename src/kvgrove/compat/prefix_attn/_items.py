"""From a batch to PAT's work items, by way of kvgrove's prefix forest, and back again."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kvgrove.attn.planning.host.forest import find_forest, grow_nodes
from kvgrove.attn.planning.host.tiles import cut_row_tiles
from kvgrove.attn.planning.inputs import Indices, check_batch
from kvgrove.compat.prefix_attn.data_class import KernelInfo, PackedBox
from kvgrove.runtime.checks import check_int

Tiles = Sequence[Sequence[int]]  # each is [query vectors, tokens, warps]


class Item(NamedTuple):
    sequences: list[int]
    blocks: list[int]
    tokens: int
    rank: int


class SortedBatch:
    """A copy of a batch, with its rows sorted into a prefix forest of whole blocks."""

    def __init__(self, seq_lens: Indices, block_table: Indices, block_size: int) -> None:
        self.block_size = check_int("block_size", block_size, 1)
        table, self.lengths = check_batch(block_table, seq_lens, self.block_size)
        self.table = table.copy()
        self.forest = find_forest(self.table, self.lengths, self.block_size)
        self.order: list[int] = self.forest.rows.tolist()

    def best_cuts(self, max_rows: int) -> list[int]:
        """Where kvgrove would start each tile of at most `max_rows` sorted rows."""
        links = self.forest.shared // self.block_size
        return list(cut_row_tiles(links, np.arange(len(links) + 1), max_rows, True)[:-1])

    def items(self, max_rows: int, cuts: Iterable[int] = ()) -> list[Item]:
        """An item for each node and each `max_rows` of its rows. Nothing is shared over a cut."""
        shared = self.forest.shared // self.block_size * self.block_size
        shared[list(cuts)] = 0
        nodes = [(node, 0) for node in grow_nodes(self.forest.lengths, shared)]
        items = []
        for node, depth in nodes:
            nodes += [(child, depth + 1) for child in node.children]
            columns = slice(node.start // self.block_size, -(-node.stop // self.block_size))
            for first in range(node.first_row, node.last_row, max_rows):
                sequences = self.order[first : min(first + max_rows, node.last_row)]
                blocks = self.table[sequences[0], columns].tolist()
                items.append(Item(sequences, blocks, node.stop - node.start, depth))
        return items


def rows_in(tiles: Tiles, heads_per_kv: int) -> int:
    """How many sequences the largest of `tiles` holds."""
    return max(max(tile[0] for tile in tiles) // check_int("the head ratio", heads_per_kv, 1), 1)


def pack(items: Sequence[Item]) -> PackedBox:
    return PackedBox(
        q_table=[item.sequences for item in items],
        block_table=[item.blocks for item in items],
        num_seqs_per_CTA=[len(item.sequences) for item in items],
        CTA_rank=[item.rank for item in items],
        kv_in_CTA=[item.tokens for item in items],
    )


def describe(items: Sequence[Item], rows: int, tiles: Tiles, heads_per_kv: int) -> KernelInfo:
    """Items as a `KernelInfo` of lists. Each takes the first tile that holds it."""
    info = KernelInfo(num_split_per_seq=[0] * rows)
    by_tile: dict[tuple[int, ...], list[Item]] = {}
    for item in items:
        fitting = (tile for tile in tiles if tile[0] >= len(item.sequences) * heads_per_kv)
        by_tile.setdefault(tuple(next(fitting, max(tiles, key=tuple))), []).append(item)
        for sequence in item.sequences:
            info.num_split_per_seq[sequence] += 1
    for tile, its_items in by_tile.items():
        box = pack(its_items)
        box.sort_by_kv_desc()
        info.MNWs.append(list(tile))
        info.q_tables.append(box.q_table)
        info.block_tables.append(box.block_table)
        info.num_seqs_per_CTAs.append(box.num_seqs_per_CTA)
        info.CTA_ranks.append(box.CTA_rank)
        info.kv_in_CTAs.append(box.kv_in_CTA)
    info.max_split_per_seq = max(info.num_split_per_seq, default=0)
    info.max_seqs_in_CTA = max((len(item.sequences) for item in items), default=0)
    info.max_blocks_in_CTA = max((len(item.blocks) for item in items), default=0)
    return info


def recover_batch(
    info: KernelInfo, rows: int, block_size: int
) -> tuple[list[list[int]], list[int]]:
    """A block table and lengths that attend to just what the items of `info` do."""
    found: list[list[Item]] = [[] for _ in range(rows)]
    columns = (
        info.q_tables, info.num_seqs_per_CTAs, info.block_tables, info.kv_in_CTAs, info.CTA_ranks
    )  # fmt: skip
    for tile in zip(*columns, strict=True):
        for listed, count, blocks, tokens, rank in zip(*map(_to_list, tile), strict=True):
            sequences = (
                listed[:count] if isinstance(listed, list) else range(listed, listed + count)
            )
            check_int("a value of kv_in_CTAs", tokens, 0, len(blocks) * block_size)
            item = Item(list(sequences), blocks[: -(-tokens // block_size)], tokens, rank)
            for sequence in sequences:
                found[check_int("a value of query_tables", sequence, 0, rows - 1)].append(item)

    if (splits := _to_list(info.num_split_per_seq)) != [len(items) for items in found]:
        raise ValueError(
            f"num_split_per_seq must count the items of each of q's {rows} sequences, "
            f"got {len(splits)} counts: {splits!r:.60}"
        )
    for sequence, items in enumerate(found):
        items.sort(key=lambda item: (item.tokens % block_size != 0, item.rank))
        if len(items) > 1 and items[-2].tokens % block_size:
            raise ValueError(f"sequence {sequence} has two items that end partway through a block")
    table = [[block for item in items for block in item.blocks] for items in found]
    return table, [sum(item.tokens for item in items) for items in found]


def _to_list(values: Any) -> list[Any]:
    return list(values.tolist() if isinstance(values, torch.Tensor) else values)
