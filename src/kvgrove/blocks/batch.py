"""One step's sequences as the arrays that a model, the cache write and attention take."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kvgrove.blocks.arrays import Ids
from kvgrove.blocks.sequence import CachedSequence
from kvgrove.runtime.scalars import check_int


@dataclass(eq=False)
class Receipt:
    """What the cache needs to know of a batch, out of reach of changes to its arrays."""

    cache: object
    num_transfers: int  # that the cache had asked for when the batch was made
    sequences: list[CachedSequence]
    stops: list[int]
    truncations: list[int]
    dropped: bool = False

    @cached_property
    def stop_of(self) -> dict[CachedSequence, int]:
        return dict(zip(self.sequences, self.stops, strict=True))


@dataclass(frozen=True, eq=False)
class Batch:
    """B rows, and their T new tokens packed row after row. The arrays are the caller's to keep."""

    block_table: NDArray[np.int32]  # [B, W], padded with 0
    seq_lens: NDArray[np.int32]  # [B], the new tokens included
    query_lens: NDArray[np.int32]  # [B]
    tokens: Ids  # [T]
    positions: Ids  # [T], within the sequence
    slots: Ids  # [T]: block * block_size + offset
    _receipt: Receipt = field(repr=False)


def row_stops(sequences: list[CachedSequence], query_lens: Iterable[int] | None) -> list[int]:
    """How long each sequence will be, counting the tokens that this step computes."""
    if query_lens is None:
        return [len(sequence._tokens) for sequence in sequences]
    counts = list(islice(query_lens, len(sequences) + 1))
    if len(counts) != len(sequences):
        got = "more" if len(counts) > len(sequences) else len(counts)
        raise ValueError(f"query_lens must have {len(sequences)} entries, got {got}")
    return [
        sequence._num_committed + check_int(f"query_lens[{row}]", count, 0, sequence.num_pending)
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True))
    ]


def pack(receipt: Receipt, block_size: int) -> Batch:
    sequences, stops = receipt.sequences, receipt.stops
    width = -(-max(stops, default=0) // block_size)
    table = np.zeros((len(sequences), width), np.int32)
    cells = table.reshape(-1).data  # a memoryview takes a row several times faster than NumPy
    tokens = array("I")
    for row, (sequence, stop) in enumerate(zip(sequences, stops, strict=True)):
        used = -(-stop // block_size)
        cells[row * width : row * width + used] = sequence._blocks[:used]
        tokens += sequence._tokens[sequence._num_committed : stop]

    seq_lens = np.array(stops, np.int32)
    query_lens = seq_lens - np.array([sequence._num_committed for sequence in sequences], np.int32)
    rows = np.arange(len(sequences)).repeat(query_lens)
    positions = np.arange(len(tokens)) + (seq_lens - query_lens.cumsum())[rows]
    columns, offsets = np.divmod(positions, block_size)
    slots = table[rows, columns].astype(np.int64) * block_size + offsets
    return Batch(table, seq_lens, query_lens, np.array(tokens, np.int64), positions, slots, receipt)
