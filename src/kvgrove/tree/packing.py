"""`pack_tree`, and the tree that it returns."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.uploads import upload_array
from kvgrove.tree.layout import POSITIONS, Layout, find_layout


class PrefixTree:
    """The last token of each distinct prefix, T in all, laid out depth first."""

    def __init__(self, tokens: Ids, offsets: Ids, layout: Layout, device: torch.device) -> None:
        self.tokens = upload_array(tokens[layout.sources], device)  # [T]
        self.links = upload_array(layout.links, device)  # [4, T], as in layout.py
        self.positions = self.links[POSITIONS].long()  # [T]: each token's depth
        self._indices, self._lengths = layout.indices, np.diff(offsets)

    @cached_property
    def indices(self) -> tuple[Tensor, ...]:
        """For each sequence, where its tokens lie among the T."""
        indices = upload_array(self._indices, self.tokens.device).long()
        return indices.split(self._lengths.tolist()) if len(self._lengths) else ()

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        given = f"{len(self._indices):,} in {len(self._lengths):,} sequences"
        return f"PrefixTree({len(self):,} tokens for {given}, on {self.tokens.device})"


def pack_tree(sequences: Iterable[Any], device: torch.device | str | None = None) -> PrefixTree:
    """Pack sequences of token ids, with no padding, so that what they begin with is there once.

    Each is a list, an array or a tensor. The tree is put on `device`. By default that is the first
    sequence's if it is a tensor, and else the CPU.
    """
    if isinstance(sequences, str | bytes | dict) or not isinstance(sequences, Iterable):
        raise TypeError(f"sequences must be a list of sequences, got {type(sequences).__name__}")
    rows = list(sequences)
    if device is None:
        device = rows[0].device if rows and isinstance(rows[0], Tensor) else "cpu"
    arrays = [_token_ids(index, row) for index, row in enumerate(rows)]
    tokens = np.concatenate([np.empty(0, np.int64), *arrays])
    offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
    if len(tokens) and tokens.min() < 0:
        index = offsets.searchsorted(tokens.argmin(), "right") - 1
        raise ValueError(f"sequences[{index}] must hold token ids from 0 up, got {tokens.min()}")
    return PrefixTree(tokens, offsets, find_layout(tokens, offsets), resolve_device(device))


def _token_ids(index: int, row: Any) -> Ids:
    try:
        ids = np.asarray(row.cpu() if isinstance(row, Tensor) else row)
    except (ValueError, TypeError, RuntimeError):  # ragged, or of a dtype that NumPy lacks
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(f"sequences[{index}] must be a flat list of token ids, got {row!r:.60}")
    return ids.astype(np.int64, copy=False)
