"""The planner on its own, at sizes that would be slow to attend over."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.attn.backends import reference
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import unwrap
from kvgrove.attn.planning.host.balance import balance_q_tiles
from kvgrove.attn.planning.host.forest import find_forest, grow_nodes
from kvgrove.attn.planning.host.tiles import cut_row_tiles
from kvgrove.attn.planning.inputs import check_batch
from kvgrove.workloads.batches import REFERENCE_TREES, rollout_batch, tree_batch
from tests.attn.strategies import batches


@pytest.fixture
def plan_for_h100(monkeypatch):
    monkeypatch.setattr("kvgrove.attn.planner.uses_triton", lambda device: True)

    def plan(table, lengths, block_size, heads=(64, 8), dim=128, **options):
        shape = {"num_q_heads": heads[0], "num_kv_heads": heads[1], "head_dim": dim}
        return kg.plan(table, lengths, block_size=block_size, device="cpu", **shape, **options)

    return plan


def token_strings(rows, lengths, block_size):
    return [np.repeat(row, block_size)[:n].tolist() for row, n in zip(rows, lengths, strict=True)]


@given(batches(2, max_rows=40))
def test_the_forest_is_the_sorted_rows_and_their_common_prefixes(batch):
    forest = find_forest(*check_batch(*batch, 2), 2)
    strings = token_strings(*batch, 2)
    ordered = [strings[row] for row in forest.rows]
    assert ordered == sorted(strings)
    assert forest.shared.tolist() == [
        sum(
            1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))
        )
        for a, b in itertools.pairwise([[], *ordered])
    ]
    assert forest.max_block == max(itertools.chain(*strings), default=-1)

    covered, distinct, nodes = (
        np.zeros(len(strings), int),
        0,
        grow_nodes(forest.lengths, forest.shared),
    )
    for node in nodes:
        nodes += node.children
        assert (
            len({tuple(row[: node.stop]) for row in ordered[node.first_row : node.last_row]}) == 1
        )
        covered[node.first_row : node.last_row] += node.stop - node.start
        distinct += node.stop - node.start
    assert covered.tolist() == forest.lengths.tolist()
    assert distinct == forest.distinct


@given(st.lists(st.integers(0, 5), min_size=1, max_size=8), st.integers(1, 5))
def test_no_other_cuts_walk_fewer_kv_tiles(shared, max_rows):
    shared = np.array([0, *shared])
    rows = len(shared)
    first_rows = cut_row_tiles(shared, np.arange(rows + 1), max_rows, True)
    assert np.diff(first_rows).max() <= max_rows
    assert shared[first_rows[:-1]].sum() == min(
        shared[list(cuts)].sum()
        for count in range(rows)
        for cuts in itertools.combinations(range(1, rows), count)
        if np.diff([0, *cuts, rows]).max() <= max_rows
    )


@settings(max_examples=40)
@given(batches(16, max_rows=150, max_growth=1500), st.sampled_from([(64, 8), (4, 4), (7, 1)]))
def test_a_plan_shows_each_row_each_of_its_tokens_once(plan_for_h100, batch, heads):
    plan = plan_for_h100(*batch, 16, heads)
    host = tables.view_tables(
        unwrap(plan).buffer.numpy(), unwrap(plan).layout, unwrap(plan).spec.kv_tile_width
    )
    order = host.queries[:, tables.QUERY_TOKEN]
    seen, loaded = [[] for _ in order], 0
    for run in reference.runs(unwrap(plan), host):
        slots = (16 * run.blocks[:, None] + np.arange(16)).ravel()
        slots = slots[run.position % 16 :][: run.tokens]
        loaded += run.tokens
        for row in order[run.start : run.stop]:
            seen[row] += slots.tolist()
    for slots, string in zip(seen, token_strings(*batch, 16), strict=True):
        assert sorted(slots) == sorted(16 * block + at % 16 for at, block in enumerate(string))
    assert plan.stats.distinct <= plan.stats.loaded == loaded <= plan.stats.attended

    (heads, _, config), partials = unwrap(plan).spec, unwrap(plan).layout.partials
    assert (host.items[:, tables.ITEM_STOP] <= config.queries_per_tile(heads)).all()
    assert sorted(host.sources[:partials]) == list(range(partials))


@given(
    st.lists(st.integers(0, 300), max_size=30),
    st.integers(1, 70),
    st.integers(0, 24),
    st.integers(1, 2),
)
def test_a_schedule_has_room_for_its_items_and_they_cover_the_work(sizes, workers, overhead, pair):
    q_tiles = np.array([np.cumsum([0, *sizes])[:-1], sizes], np.int64).T
    quota = -(-(sum(sizes) + overhead * len(sizes)) // workers)
    cost = SimpleNamespace(overhead=overhead, iteration_tiles=pair)
    items, *_ = balance_q_tiles(
        q_tiles, workers, quota, cost
    )  # as Python, which checks its indices
    walked = [(q_tile, first + n) for first, count, q_tile in items for n in range(count)]
    assert sorted(walked) == list(zip(np.repeat(range(len(sizes)), sizes), itertools.count()))


def test_a_plan_too_large_is_refused():
    shape = {"num_q_heads": 1, "num_kv_heads": 1, "head_dim": 32, "block_size": 2**24}
    with pytest.raises(ValueError, match="block_table and seq_lens need a plan of"):
        kg.plan(np.arange(1024)[:, None], [2**24] * 1024, **shape)


def test_stats_count_tokens(plan_for_h100):
    batch = tree_batch("1,8_4096,256", 16)
    stats = plan_for_h100(batch.table, batch.lengths, 16).stats
    assert (stats.attended, stats.distinct, stats.loaded) == (8 * 4352, 6144, 6144)
    stats = plan_for_h100(batch.table, batch.lengths, 16, share=False).stats
    assert (stats.distinct, stats.loaded) == (6144, 8 * 4352)


def test_tiles_are_cut_between_prompts_not_through_them(plan_for_h100):
    batch = tree_batch("20,200_2048,64", 16)
    stats = plan_for_h100(batch.table, batch.lengths, 16, heads=(32, 8)).stats
    assert stats.loaded == stats.distinct


@pytest.mark.parametrize("tree", [*REFERENCE_TREES, "1,1024_30000,32", "1_1000000", "rollouts"])
def test_scratch_is_bounded_by_the_gpu_not_by_the_batch(plan_for_h100, tree):
    batch = rollout_batch(16, 16, 32) if tree == "rollouts" else tree_batch(tree, 32)
    plan = plan_for_h100(batch.table, batch.lengths, 32)
    assert 4 * unwrap(plan).layout.partials * 64 * 129 <= 20 * 2**20
    assert unwrap(plan).buffer.nbytes <= batch.table.nbytes * 2 + 2**14


def test_one_long_row_is_spread_over_the_whole_gpu(plan_for_h100):
    batch = tree_batch("1_100000", 16)
    assert unwrap(plan_for_h100(batch.table, batch.lengths, 16)).layout.workers * 8 >= 128


@pytest.mark.parametrize(("rows", "tokens"), [(16384, 3), (2, 1_000_000)])
def test_the_largest_promised_batches(rows, tokens):
    blocks = -(-tokens // 16)
    table = torch.arange(rows * blocks).view(rows, blocks) % 64
    plan = kg.plan(
        table, [tokens] * rows, num_q_heads=1, num_kv_heads=1, head_dim=32, block_size=16
    )
    device = unwrap(plan).devices[0]
    cache = torch.full((64, 16, 1, 32), 2.0, device=device)
    out, lse = kg.attention(cache.new_zeros(rows, 1, 32), cache, cache, plan, return_lse=True)
    torch.testing.assert_close(out, torch.full_like(out, 2))
    torch.testing.assert_close(lse, torch.full_like(lse, np.log(tokens)))


@pytest.mark.parametrize("tree", ["64_4096", "128_4096", "24_3000", "256_1024"])
def test_a_long_unshared_read_fills_the_gpu_with_narrow_tiles(plan_for_h100, tree):
    batch = tree_batch(tree, 32)
    plan = plan_for_h100(batch.table, batch.lengths, 32, heads=(32, 8))
    assert unwrap(plan).spec.config.block_m == 16
    assert unwrap(plan).layout.workers * 8 >= 0.95 * 3 * 132
