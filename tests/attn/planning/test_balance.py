"""What makes a schedule fast on Hopper, from either planner. Here there are 16 workers."""

from collections import Counter

import numpy as np
import pytest
import torch

import kvgrove as kg
from kvgrove.attn import planner
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import unwrap
from kvgrove.runtime.gpu import Gpu

SHAPE = {"num_q_heads": 32, "num_kv_heads": 8, "head_dim": 128, "block_size": 64}
QUERIES, KV_TILE = 32, 32  # in a query tile, and the tokens in a KV tile


@pytest.fixture(params=["host", "device"])
def work_lists(request, kernels, monkeypatch):
    """Plans rows that share nothing, and gives each worker's items."""
    monkeypatch.setattr(planner, "describe_gpu", lambda _: Gpu(132, 228 * 1024, 90, hopper=True))

    def plan(lengths, query_lens):
        table = np.arange(len(lengths) * -(-max(lengths) // 64)).reshape(len(lengths), -1)
        if request.param == "device":
            table = torch.tensor(table, dtype=torch.int32, device=kernels)
        else:
            table = table.tolist()
        data = unwrap(kg.plan(table, lengths, query_lens=query_lens, device=kernels, **SHAPE))
        words = data.buffer.cpu().numpy()
        items = tables.view_tables(words, data.layout, data.spec.kv_tile_width).items
        lists = [[items[worker]] for worker in range(data.layout.workers)]
        for own in lists:
            while own[-1][tables.ITEM_NEXT] >= 0:
                own.append(items[own[-1][tables.ITEM_NEXT]])
        return [np.array(own) for own in lists if own[0][tables.ITEM_STOP]]

    return plan


def test_a_short_prefill_is_balanced_without_a_merge(work_lists):
    lists = work_lists([700], [700])
    assert max(own[:, tables.ITEM_KV_TILES].sum() for own in lists) == 22  # its longest tile
    assert all((own[:, tables.ITEM_PARTIAL] < 0).all() for own in lists)


def test_short_rows_that_share_nothing_fill_the_gpu_without_a_merge(work_lists):
    lists = work_lists([60] * 32, [1] * 32)
    assert [own[:, tables.ITEM_STOP].tolist() for own in lists] == [[2]] * 16
    assert all((own[:, tables.ITEM_PARTIAL] < 0).all() for own in lists)


def test_the_tiles_of_a_chunk_are_split_at_equal_positions(work_lists):
    lists = work_lists([32_000], [3 * QUERIES])
    assert len(lists) >= 15
    readers = Counter(own[0, tables.ITEM_FIRST_KV_TILE] for own in lists)
    assert len(readers) <= 6  # so L2 serves two reads in three


def test_the_tiles_of_one_row_run_together(work_lists):
    lists = work_lists([3000] * 4, [16 * QUERIES] * 4)
    for wave in range(4):
        assert len({own[wave, tables.ITEM_QUERY] // (16 * QUERIES) for own in lists}) == 1


def test_hundreds_of_query_tiles_each_run_once(work_lists):
    lengths = [8000, 500, 30_000]
    items = np.concatenate(work_lists(lengths, [8000, 480, 1]))
    found = Counter()
    for item in items:
        found[item[tables.ITEM_QUERY]] += item[tables.ITEM_KV_TILES]
    ends = [*range(QUERIES, 8001, QUERIES), *range(20 + QUERIES, 501, QUERIES), 30_000]
    assert found == {index * QUERIES: -(-end // KV_TILE) for index, end in enumerate(ends)}
