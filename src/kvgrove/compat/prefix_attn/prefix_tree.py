"""PAT's Python planner, which returns its work items as lists."""

from kvgrove.attn.planning.inputs import Indices
from kvgrove.compat.prefix_attn._items import SortedBatch, Tiles, describe, rows_in
from kvgrove.compat.prefix_attn.data_class import KernelInfo
from kvgrove.runtime.checks import check_int

_TILES = ((16, 128, 1), (32, 128, 2), (64, 128, 4))


class PrefixTree:
    def __init__(self, block_size: int) -> None:
        self.block_size = check_int("block_size", block_size, 1)
        self._batch: SortedBatch | None = None

    def build_radix_tree(self, seq_lens: Indices, block_table: Indices) -> None:
        """Take a batch, in place of any earlier one."""
        self._batch = SortedBatch(seq_lens, block_table, self.block_size)

    def pack_schedule(
        self,
        MNWs: Tiles | None = None,
        HRatio: int = 1,
        kvHead: int = 8,
        use_compute_model: bool = False,
    ) -> KernelInfo:
        """The nodes of each of kvgrove's tiles. The last two arguments change nothing here."""
        batch, tiles = self._built(), MNWs or _TILES
        max_rows = rows_in(tiles, HRatio)
        items = batch.items(max_rows, batch.best_cuts(max_rows))
        return describe(items, len(batch.order), tiles, HRatio)

    def naive_schedule(self, HRatio: int = 1) -> KernelInfo:
        """The nodes of the whole tree."""
        batch = self._built()
        return describe(batch.items(rows_in(_TILES, HRatio)), len(batch.order), _TILES, HRatio)

    def _built(self) -> SortedBatch:
        if self._batch is None:
            raise ValueError("the tree is empty: call build_radix_tree first")
        return self._batch
