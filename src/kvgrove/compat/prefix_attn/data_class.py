"""PAT's containers. A work item is some sequences, and blocks that they all read."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import torch

from kvgrove.runtime.checks import check_int

Device = torch.device | str | int


class Sequence:
    def __init__(self, block_size: int, seqlen: int = 0) -> None:
        self.block_size = check_int("block_size", block_size, 1)
        self.seqlen = check_int("seqlen", seqlen, 0)
        self.block_ids: list[int] = []

    def append_blocks(self, blocks: Iterable[int], tokens: int | None = None) -> None:
        """Add blocks that hold `tokens` tokens, or that are full."""
        blocks = list(blocks)
        self.seqlen += len(blocks) * self.block_size if tokens is None else tokens
        self.block_ids += blocks


class SeqGroup:
    """A batch. It starts as `num_seqs` sequences of random lengths that have no blocks yet."""

    def __init__(
        self, block_size: int, min_seqlen: int = 0, max_seqlen: int = 0, num_seqs: int = 0
    ) -> None:
        self.block_size = check_int("block_size", block_size, 1)
        if num_seqs:
            check_int("max_seqlen", max_seqlen, min_seqlen)
        self.sequences = [
            Sequence(block_size, random.randint(min_seqlen, max_seqlen)) for _ in range(num_seqs)
        ]
        self.is_sorted = False

    def __len__(self) -> int:
        return len(self.sequences)

    @property
    def seqlens(self) -> list[int]:
        return [sequence.seqlen for sequence in self.sequences]

    @property
    def max_seqlen(self) -> int:
        return max(self.seqlens, default=0)

    @property
    def max_num_blocks(self) -> int:
        return max((len(sequence.block_ids) for sequence in self.sequences), default=0)

    def get_block_ids(self) -> list[list[int]]:
        return [list(sequence.block_ids) for sequence in self.sequences]

    def get_padded_block_ids(self, padding_value: int = -1) -> list[list[int]]:
        return pad_rows(self.get_block_ids(), padding_value, self.max_num_blocks)

    def sort(self, reverse: bool = False) -> None:
        self.sequences.sort(key=lambda sequence: sequence.block_ids, reverse=reverse)
        self.is_sorted = True

    def set_common_prefix_blocks(self, prefix_blocks: list[int]) -> None:
        """Give the blocks to every sequence that is long enough to fill them."""
        for sequence in self.sequences:
            if sequence.seqlen >= len(prefix_blocks) * self.block_size:
                sequence.append_blocks(prefix_blocks, tokens=0)

    def add_random_prefix_blocks(self, random_blocks: list[list[int]]) -> None:
        """Lengthen every sequence by one of the lists, picked at random."""
        for sequence in self.sequences:
            sequence.append_blocks(random.choice(random_blocks))


def create_seq_group(
    block_tables: list[list[int]], seq_lens: list[int], block_size: int
) -> SeqGroup:
    """A group whose sequences use these rows themselves, not copies."""
    if len(block_tables) != len(seq_lens):
        raise ValueError(
            f"block_tables has {len(block_tables)} rows, but seq_lens has {len(seq_lens)}"
        )
    group = SeqGroup(block_size)
    for blocks, length in zip(block_tables, seq_lens, strict=True):
        group.sequences.append(Sequence(block_size, length))
        group.sequences[-1].block_ids = blocks
    return group


@dataclass
class PackedBox:
    """Items, one entry in each field: lists at first, and tensors after `to_tensor`."""

    q_table: Any = field(default_factory=list)  # the item's sequences, or only the first
    block_table: Any = field(default_factory=list)
    num_seqs_per_CTA: Any = field(default_factory=list)
    CTA_rank: Any = field(default_factory=list)  # its place among the items of its sequences
    kv_in_CTA: Any = field(default_factory=list)  # its tokens

    def __lt__(self, other: "PackedBox") -> bool:
        return bool(self.kv_in_CTA > other.kv_in_CTA)

    def sort_by_kv_desc(self) -> None:
        order = sorted(range(len(self.kv_in_CTA)), key=lambda item: -self.kv_in_CTA[item])
        for column in fields(self):
            values = getattr(self, column.name)
            ordered = values[order] if torch.is_tensor(values) else [values[i] for i in order]
            setattr(self, column.name, ordered)

    def to_tensor(self, device: Device) -> None:
        for column in fields(self):
            setattr(self, column.name, _to_int32(getattr(self, column.name), device))


@dataclass
class KernelInfo:
    """Items by tile: each of the first six fields has one entry for each tile in `MNWs`."""

    q_tables: list[Any] = field(default_factory=list)
    block_tables: list[Any] = field(default_factory=list)
    num_seqs_per_CTAs: list[Any] = field(default_factory=list)
    CTA_ranks: list[Any] = field(default_factory=list)
    kv_in_CTAs: list[Any] = field(default_factory=list)
    MNWs: list[list[int]] = field(default_factory=list)
    num_split_per_seq: Any = field(default_factory=list)
    max_split_per_seq: int = 0
    max_seqs_in_CTA: int = 0
    max_blocks_in_CTA: int = 0
    reverse_index: Any = None
    sort_index: Any = None

    def to_tensor(self, device: Device) -> None:
        for name in ("q_tables", "block_tables", "num_seqs_per_CTAs", "CTA_ranks", "kv_in_CTAs"):
            setattr(self, name, [_to_int32(values, device) for values in getattr(self, name)])
        for name in ("num_split_per_seq", "reverse_index", "sort_index"):
            if (values := getattr(self, name)) is not None:
                setattr(self, name, _to_int32(values, device))


def pad_rows(rows: Iterable[Iterable[Any]], pad: Any, width: int) -> list[list[Any]]:
    return [row + [pad] * (width - len(row)) for row in map(list, rows)]


def _to_int32(values: Any, device: Device) -> torch.Tensor:
    if isinstance(values, list) and values and isinstance(values[0], list | tuple):
        values = pad_rows(values, 0, max(map(len, values)))
    return torch.as_tensor(values, dtype=torch.int32, device=device)
