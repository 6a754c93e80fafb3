"""PAT's simpler planners, which pack neighbouring sequences."""

import numpy as np

from kvgrove.attn.planning.inputs import Indices
from kvgrove.compat.prefix_attn._items import Item, SortedBatch, Tiles, describe, pack, rows_in
from kvgrove.compat.prefix_attn.data_class import Device, KernelInfo, PackedBox, SeqGroup
from kvgrove.runtime.checks import check_int

_TILES = ((64, 128, 4),)


def schedule(
    seq_lens: Indices,
    block_table: Indices,
    block_size: int,
    k: int,
    qkv_tile_types: Tiles | None = None,
    h_q_kv_ratio: int = 1,
) -> KernelInfo:
    """Sort the sequences, and pack up to `k` at a time with what they have in common.

    Indices refer to the sorted order: pass q[sort_index], and read out[reverse_index].
    """
    batch, tiles = SortedBatch(seq_lens, block_table, block_size), qkv_tile_types or _TILES
    max_rows = min(check_int("k", k, 1), rows_in(tiles, h_q_kv_ratio))
    place = np.argsort(batch.order).tolist()
    items = [
        item._replace(sequences=[place[sequence] for sequence in item.sequences])
        for item in batch.items(max_rows, batch.best_cuts(max_rows))
    ]
    info = describe(items, len(place), tiles, h_q_kv_ratio)
    info.sort_index, info.reverse_index = batch.order, place
    return info


def schedule_naive(seq_lens: list[int], block_table: list[list[int]], device: Device) -> KernelInfo:
    """One item for each sequence, as tensors on `device`."""
    box = _unshared(seq_lens, block_table)
    info = KernelInfo(
        q_tables=[box.q_table],
        block_tables=[box.block_table],
        num_seqs_per_CTAs=[box.num_seqs_per_CTA],
        CTA_ranks=[box.CTA_rank],
        kv_in_CTAs=[box.kv_in_CTA],
        MNWs=[list(_TILES[0])],
        num_split_per_seq=[1] * len(seq_lens),
        max_split_per_seq=1,
        max_seqs_in_CTA=1,
        max_blocks_in_CTA=max(map(len, block_table), default=0),
        reverse_index=box.q_table,
        sort_index=box.q_table,
    )
    info.to_tensor(device)
    return info


def pack_prefix_blocks(seq_group: SeqGroup, block_size: int, k: int = 64) -> PackedBox:
    """`schedule`'s items for a sorted group. `q_table` holds the first sequence of each."""
    if not seq_group.is_sorted:
        raise ValueError("seq_group must be sorted: call its sort() first")
    check_int("k", k, 1, _TILES[0][0])
    batch = SortedBatch(seq_group.seqlens, seq_group.get_block_ids(), block_size)
    items = []
    for item in batch.items(k, batch.best_cuts(k)):
        # The group's order can differ from the forest's, and an item names neighbours only.
        sequences = np.sort(item.sequences)
        for run in np.split(sequences, np.flatnonzero(np.diff(sequences) > 1) + 1):
            items.append(item._replace(sequences=run.tolist()))
    return _by_first_sequence(items)


def pack_without_prefix(seq_group: SeqGroup, block_size: int) -> PackedBox:
    """One item for each sequence, with all of its blocks."""
    return _unshared(seq_group.seqlens, seq_group.get_block_ids())


def _unshared(seq_lens: list[int], block_table: list[list[int]]) -> PackedBox:
    if len(block_table) != len(seq_lens):
        raise ValueError(
            f"block_table has {len(block_table)} rows, but seq_lens has {len(seq_lens)}"
        )
    rows = enumerate(zip(block_table, seq_lens, strict=True))
    return _by_first_sequence([Item([row], list(ids), length, 0) for row, (ids, length) in rows])


def _by_first_sequence(items: list[Item]) -> PackedBox:
    box = pack(items)
    box.q_table = [item.sequences[0] for item in items]
    return box
