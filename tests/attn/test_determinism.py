"""With deterministic=True, a query's bits depend on its own row's contents and on nothing else."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove.attn import planner
from kvgrove.attn.plan import tables
from kvgrove.attn.plan.plan import unwrap
from kvgrove.attn.planning.host import build, segments
from tests.attn.scenes import Model, make_scene, samples
from tests.attn.strategies import ragged_batches

BASE = Model(dtype=torch.bfloat16, deterministic=True)
MODELS = {
    "plain": BASE,
    "everything": replace(BASE, window=400, softcap=20.0, sinks=True, fp8=torch.float8_e4m3fn),
    "float32": replace(BASE, heads=(3, 1), dim=40, dtype=torch.float32),
    "wide": replace(BASE, heads=(2, 1), dim=256),
    "wider": replace(BASE, heads=(8, 2), dim=512),
    "mla": replace(BASE, heads=(16, 1), dim=576, rope=64),
}
pytestmark = pytest.mark.usefixtures("small_gpu")


@pytest.fixture(params=MODELS.values(), ids=MODELS)
def model(request):
    return request.param


def batch_of(model, device):
    """Row 0 has 600 tokens, 512 of them shared with the rest."""
    return make_scene(*samples(512, [88, 1, 100, 40]), [2, 1, 1, 3], device, model)


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert torch.equal(result, wanted)


def test_alone_or_in_any_batch_with_shared_or_private_blocks(device, model):
    scene = batch_of(model, device)
    out, lse = scene.check()
    for rows in ([0], [3, 2, 1, 0]):
        part, tokens = scene.select(rows)
        assert_same(part.run(), (out[tokens], lse[tokens]))

    blocks = len(scene.k)
    scene.k, scene.v = (torch.cat([cache, cache]) for cache in (scene.k, scene.v))
    scene.table[0] += blocks
    assert_same(scene.run(), (out, lse))


def test_however_the_work_is_divided_and_wherever_it_is_planned(kernels, model, monkeypatch):
    scene = batch_of(model, kernels)
    expected = scene.run(scene.plan(on_device=True))
    assert_same(scene.run(scene.planner(max_seq_len=32768).plan(*scene.indices())), expected)

    listed = []
    monkeypatch.setattr(
        planner,
        "build_plan",
        lambda *all: listed.extend(build.every_plan(*all)) or listed[0],
    )
    scene.plan()
    split = [built for built in listed if built.layout.partials]
    for built in (listed[0], split[0]):
        monkeypatch.setattr(planner, "build_plan", lambda *_, chosen=built: chosen)
        assert_same(scene.run(), expected)


@pytest.fixture
def device_segments(kernels, monkeypatch):
    """Planning on the device splits into segments whenever it has room for the partials."""
    from kvgrove.attn.planning.device import build

    usual = build._configure
    monkeypatch.setattr(build, "_configure", lambda *all: usual(*all)._replace(depth_us=-1e6))
    return kernels


def is_split(plan):
    plan = unwrap(plan)
    found = tables.view_tables(plan.buffer.cpu().numpy(), plan.layout, plan.spec.kv_tile_width)
    return found.items[0, tables.ITEM_PARTIAL] >= 0


@pytest.mark.parametrize("window", [None, 300])
@settings(max_examples=6)
@given(data=st.data())
def test_segments_planned_on_the_device_give_the_same_bits(device_segments, window, data):
    model = replace(BASE, heads=(8, 1), dim=32, window=window)
    rows, lengths, query_lens = data.draw(ragged_batches(model, 12, max_rows=5, max_growth=600))
    scene = make_scene(rows, lengths, query_lens, device_segments, model)
    plan = scene.plan(on_device=True)
    assert is_split(plan) or not plan.stats.attended or len(scene.q) > 20
    assert_same(scene.check(plan), scene.run())


def test_a_long_shared_prefix_is_split_on_the_device_and_still_read_once(kernels):
    scene = make_scene(*samples(2048, [30, 1, 70]), 1, kernels, BASE)
    plan = scene.plan(on_device=True)
    assert is_split(plan)
    assert plan.stats.loaded == 2048 + 101
    assert_same(scene.check(plan), scene.run())


def test_rows_with_a_short_prefix_are_spread_over_the_workers_without_a_merge(kernels):
    scene = make_scene(*samples(64, [100] * 8), 1, kernels, BASE)
    plan = scene.plan(on_device=True)
    most, prefix_reads = min(unwrap(plan).layout.workers, 8), (plan.stats.loaded - 8 * 100) / 64
    assert 1 <= most / 2 < prefix_reads <= most
    assert not is_split(plan)
    assert_same(scene.check(plan), scene.run())


def test_rows_that_share_nothing_do_not_hide_a_long_prefix_from_the_device(kernels):
    rows, lengths = samples(2048, [1] * 6)
    unshared = [[200 + row] for row in range(26)]
    scene = make_scene(rows + unshared, lengths + [1] * 26, 1, kernels, BASE)
    assert scene.plan(on_device=True).stats.loaded == 2048 + 32


def test_prefilled_in_chunks_or_decoded(device):
    whole = make_scene([range(20)], [270], [30], device, BASE)
    out, lse = whole.run()
    for start, stop in ((0, 10), (15, 16), (16, 17), (17, 30)):
        lengths, query_lens = np.array([240 + stop]), np.array([stop - start])
        chunk = replace(whole, q=whole.q[start:stop], lengths=lengths, query_lens=query_lens)
        assert_same(chunk.run(), (out[start:stop], lse[start:stop]))


def test_the_planner_and_the_kernel_agree_on_longer_segments(kernels, monkeypatch):
    assert [segments.segment_start(at, 256) for at in (255, 8191, 8703, 16383, 17407)] == [
        0,
        7936,
        8192,
        15872,
        16384,
    ]
    scene = make_scene([range(600)], [9500], 1, kernels, BASE, window=1700)
    split = scene.plan()
    assert unwrap(split).layout.partials == 5
    on_device = scene.plan(on_device=True)
    assert is_split(on_device)
    monkeypatch.setattr(planner, "build_plan", partial(planner.build_plan, candidate=0))
    whole = scene.plan()
    assert not unwrap(whole).layout.partials
    assert_same(scene.run(split), scene.run(whole))
    assert_same(scene.run(split), scene.run(on_device))


@pytest.mark.parametrize("on_device", [False, True])
def test_the_default_mode_repeats_its_bits_for_the_same_batch(kernels, on_device):
    scene = batch_of(Model(), kernels)
    assert_same(scene.run(scene.plan(on_device)), scene.run(scene.plan(on_device)))
