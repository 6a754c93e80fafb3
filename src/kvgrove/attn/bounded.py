"""A `Planner` whose buffer is sized by the cache, and not by rows times the longest row."""

from typing import Any

import torch
from torch import Tensor

from kvgrove.attn.backends import tile_configs
from kvgrove.attn.plan.limits import MAX_ROW_TOKENS
from kvgrove.attn.plan.plan import Plan, unwrap
from kvgrove.attn.plan.spec import NO_WINDOW, HeadShape, PlanOptions
from kvgrove.attn.planner import Planner, config_table, upload_plan
from kvgrove.attn.planning.capacity import Capacity
from kvgrove.attn.planning.host.build import build_plan
from kvgrove.attn.planning.inputs import check_host_batch
from kvgrove.runtime.gpu import Gpu

# A step that attends to more tokens than this is so long that a wait for the GPU adds little.
LEAST_ROOM = 2**25


class BoundedPlanner(Planner):
    """The GPU's planner trusts that it has room, and only the lengths can prove that it does.

    So `plan` must be given rows that add up to at most `room` tokens. A larger batch shares most of
    its blocks, since the cache holds it, and goes to `plan_large`. No row is cut for its length.

    Args:
        max_seq_len: the longest row to make room for.
        cache_tokens: what all the cache's blocks hold. If unknown, it is taken for `LEAST_ROOM`.
        graph_tokens: the most queries in a captured graph, whose plans must be made in place.
    """

    def __init__(self, *, cache_tokens: int | None, graph_tokens: int, **settings: Any) -> None:
        self._cache_tokens, self._graph_tokens = cache_tokens, graph_tokens
        super().__init__(**settings)

    def _allocate(
        self,
        heads: HeadShape,
        options: PlanOptions,
        capacity: Capacity,
        gpu: Gpu | None,
        device: torch.device,
    ) -> None:
        config = tile_configs(heads, options, gpu)[0]
        self.room = capacity.rows * capacity.row_tokens
        if options.window == NO_WINDOW:
            # Each row tile may list a shared prefix anew, and two neighbours overflow one tile.
            row_tiles = 2 * self._graph_tokens // config.queries_per_tile(heads) + 1
            repeated = row_tiles * capacity.row_tokens + capacity.rows * config.block_n
            distinct = self._cache_tokens or LEAST_ROOM
            self.room = min(self.room, max(distinct + repeated, LEAST_ROOM))
        capacity = capacity._replace(row_tokens=MAX_ROW_TOKENS, kv_tokens=self.room)
        super()._allocate(heads, options, capacity, gpu, device)
        self.lost_hopper = config.hopper and not unwrap(self._plan).spec.config.hopper

    def plan_large(self, block_table: Tensor, seq_lens: Tensor, query_lens: Tensor) -> Plan:
        """Plan on the host, which sees what is shared before it writes. This waits for the GPU."""
        fixed = unwrap(self._plan)
        heads, options, config = fixed.spec
        seq_lens, query_lens = seq_lens.cpu(), query_lens.cpu()
        table = block_table[:, : -(-int(seq_lens.max()) // heads.block_size)].cpu()
        if query_lens.sum() <= self._graph_tokens:
            return self.plan(table, seq_lens, query_lens)
        # A buffer of its own, but the fixed layout still, which lets the queries be padded.
        batch = check_host_batch(table, seq_lens, query_lens, heads, options)
        self._check_room(len(seq_lens), 0, int(query_lens.sum()))
        built = build_plan(batch, config_table(heads, options, self._gpu, config), fixed.layout)
        layout = built.layout._replace(words=len(built.words))
        return upload_plan(built._replace(layout=layout), fixed.devices)
