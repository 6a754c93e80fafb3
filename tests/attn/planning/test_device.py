"""Planning from a table on the device, which nobody has checked."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.attn.backends import reference
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import unwrap
from kvgrove.workloads.batches import rollout_batch
from tests.attn.scenes import Model, make_scene, samples
from tests.attn.strategies import forests

SHAPE = {"num_q_heads": 8, "num_kv_heads": 2, "head_dim": 64, "block_size": 16}


@settings(max_examples=5)
@given(forests(16, max_rows=16, max_growth=400), st.sampled_from([None, 300]))
def test_it_finds_what_the_host_finds(kernels, batch, window):
    scene = make_scene(*batch, 1, kernels, window=window)
    found, expected = scene.plan(on_device=True).stats, scene.plan().stats
    assert (found.attended, found.distinct) == (expected.attended, expected.distinct)
    assert found.distinct <= found.loaded <= found.attended


def test_many_rows_each_see_their_tokens_once_and_share_all_they_can(kernels):
    batch = rollout_batch(26, 10, 64)  # more rows than a kernel takes at once
    table, lengths = (torch.tensor(each, device=kernels) for each in (batch.table, batch.lengths))
    plan = kg.plan(table, lengths, **SHAPE | {"block_size": 64})
    host = tables.view_tables(
        unwrap(plan).buffer.cpu().numpy(), unwrap(plan).layout, unwrap(plan).spec.kv_tile_width
    )
    seen, loaded = [[] for _ in lengths], 0
    for run in reference.runs(unwrap(plan), host):
        loaded += run.tokens
        for row in host.queries[run.start : run.stop, tables.QUERY_TOKEN]:
            seen[row] += run.blocks.repeat(64)[run.position % 64 :][: run.tokens].tolist()
    for blocks, row, length in zip(seen, batch.table, batch.lengths, strict=True):
        assert blocks == row.repeat(64)[:length].tolist()
    tiles = -(
        -26 // (unwrap(plan).spec.config.queries_per_tile(unwrap(plan).spec.heads) // 10)
    )  # of whole prompts
    assert loaded == plan.stats.loaded == plan.stats.distinct + (tiles - 1) * 448  # the system's


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_planner_follows_batches_of_changing_size_and_place(kernels, deterministic):
    """On Hopper, all but the first of each size replay a graph."""
    model = Model(heads=(2, 1), dim=32, deterministic=deterministic)
    room = {"max_rows": 40, "max_seq_len": 400, "max_query_tokens": 80}
    planner = kg.Planner(**room, **model.planning(), device=kernels)
    sizes = [3, 5, 18, 1, 17] + [40, 0, 33, 16, 2] * (kernels.type == "cuda")
    for count in sizes:
        rows, lengths = samples(16 * (20 // (count + 1)), [2 + row for row in range(count + 1)])
        scene = make_scene(rows[:count], lengths[:count], 1 + count % 2, kernels, model)
        scene.check(planner.plan(*scene.indices(on_device=True)))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_corrupt_table_reads_nothing_outside_the_cache(kernels, dtype):
    scene = make_scene(*samples(128, [20, 20, 20, 20, 20]), 1, kernels)
    expected, _ = scene.run()
    blocks = len(scene.k)
    fenced = torch.full((2, 3 * blocks, 16, 2, 64), torch.nan, dtype=scene.k.dtype, device=kernels)
    fenced[:, blocks : 2 * blocks] = torch.stack([scene.k, scene.v])
    scene.k, scene.v = fenced[:, blocks : 2 * blocks]
    table, lengths, _ = scene.indices(on_device=True)
    table = table.to(dtype)
    table[1:, 3] = torch.tensor([-1, blocks, torch.iinfo(dtype).max, torch.iinfo(dtype).min])

    out, _ = scene.run(kg.plan(table, lengths, **SHAPE))
    assert out.isfinite().all()
    torch.testing.assert_close(out[0], expected[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("window", [None, 40])
def test_corrupt_lengths_are_cut_to_fit_and_reported(kernels, window, monkeypatch):
    scene = make_scene([[0, 1], [2, 3], [4, 5], [6, 7]], [32] * 4, 2, kernels, window=window)
    table = scene.indices(on_device=True)[0][:, :2]
    lengths = torch.tensor([32, 2**31 - 1, -5, 32], dtype=torch.int32, device=kernels)
    query_lens = torch.tensor([2, 2, -(2**31), 2**31 - 1], dtype=torch.int32, device=kernels)
    planner = scene.planner(max_query_tokens=12)
    plan = planner.plan(table, lengths, query_lens)
    guarded = torch.ones(20, 8, 64, dtype=torch.float16, device=kernels)
    scene.run(plan, out=guarded[:8])
    torch.testing.assert_close(guarded[:4], scene.run()[0][:4], atol=1e-3, rtol=0)
    assert (guarded[8:] == 1).all()
    with pytest.raises(ValueError, match="query_lens of 3 rows were negative, or beyond"):
        _ = plan.stats

    monkeypatch.setenv("KVGROVE_CHECK_INDICES", "1")
    with pytest.raises(ValueError, match=re.escape("seq_lens[2] must be between 0 and")):
        planner.plan(table, lengths.clamp(max=32), query_lens)


def test_more_queries_than_tokens_is_reported_unless_the_row_is_padding(kernels):
    table, lengths = torch.zeros(2, 1, device=kernels).int(), [1, 0]
    plan = kg.plan(table, lengths, query_lens=table.new_tensor([1, 3]), **SHAPE)
    assert plan.stats.attended == 1
    plan = kg.plan(table, lengths, query_lens=table.new_tensor([3, 1]), **SHAPE)
    with pytest.raises(ValueError, match="query_lens of 1 rows"):
        _ = plan.stats


def test_a_table_too_wide_to_make_room_for_is_planned_on_the_host(kernels, monkeypatch):
    monkeypatch.setattr("kvgrove.attn.planner.MAX_PLAN_WORDS", 1000)
    scene = make_scene([[0]], [5], 1, kernels)
    plan = scene.plan(on_device=True)
    assert not unwrap(plan).layout.fixed
    scene.check(plan)


def test_lengths_may_stay_on_the_host(kernels):
    scene = make_scene(*samples(128, [20, 3]), [2, 1], kernels)
    table = scene.indices(on_device=True)[0]
    scene.check(kg.plan(table, scene.lengths, query_lens=scene.query_lens, **SHAPE))


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_nothing_to_attend_to(kernels, lengths):
    scene = make_scene([[]] * len(lengths), lengths, 1, kernels, Model())
    out, lse = scene.run(scene.plan(on_device=True))
    assert out.shape == (len(lengths), 8, 64)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, n: (t.float(), n), "block_table must hold integers, got torch.float32"),
        (lambda t, n: (t, n[:1]), "block_table has 2 rows, but seq_lens has 1"),
        (lambda t, n: (t, n[None]), "seq_lens must have shape [rows], got [1, 2]"),
        (lambda t, n: (t[0], n), "block_table must have shape [rows, blocks], got [3]"),
        (lambda t, n: (t, np.array([49, 1])), "seq_lens[0] is 49, but that row of block_table"),
    ],
)
def test_what_the_host_can_see_is_checked(kernels, change, message):
    table, lengths = torch.zeros(2, 3, device=kernels).int(), torch.ones(2, device=kernels).int()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        kg.plan(*change(table, lengths), **SHAPE)
