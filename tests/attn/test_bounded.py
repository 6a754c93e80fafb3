"""`BoundedPlanner`: a buffer that the cache's size bounds, and that no batch overruns."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove.attn import bounded, planner
from kvgrove.attn.bounded import BoundedPlanner
from kvgrove.attn.plan.plan import unwrap
from kvgrove.runtime import gpu as gpus
from tests.attn.scenes import Model, make_scene, samples
from tests.attn.strategies import ragged_batches

SERVED = {"max_rows": 1024, "max_query_tokens": 8192, "graph_tokens": 512}


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(planner, "gpu_for", lambda _: gpus.H100._replace(hopper=True))


def planner_for(scene, **changes):
    limits = {
        "max_rows": len(scene.lengths),
        "max_seq_len": int(scene.lengths.max(initial=1)),
        "max_query_tokens": max(len(scene.q), 1),
        "cache_tokens": len(scene.k) * scene.model.block_size,
        "graph_tokens": len(scene.q),
    }
    settings = limits | scene.model.planning() | changes
    return BoundedPlanner(**settings, device=scene.q.device)


@pytest.mark.parametrize(("length", "mebibytes"), [(2**17, 17), (2**20, 19), (6 * 2**20, 107)])
def test_a_servers_buffer_stays_small_and_keeps_hoppers_kernel(hopper, length, mebibytes):
    shape = Model((32, 8), 128).planning()
    made = BoundedPlanner(**SERVED, **shape, max_seq_len=length, cache_tokens=2 * length)
    assert unwrap(made._plan).buffer.nbytes <= mebibytes * 2**20
    assert unwrap(made._plan).spec.config.hopper
    assert not made.lost_hopper


def test_the_buffer_stays_small_before_the_caches_size_is_known(hopper):
    """vLLM captures graphs once to measure their memory, and only then sizes its cache."""
    shape = Model((32, 8), 128).planning()
    made = BoundedPlanner(**SERVED, **shape, max_seq_len=6 * 2**20, cache_tokens=None)
    assert unwrap(made._plan).buffer.nbytes <= 117 * 2**20
    assert not made.lost_hopper


@settings(max_examples=30)
@given(data=st.data(), q_heads=st.sampled_from([4, 16, 64]))
def test_any_graphs_batch_that_the_cache_holds_is_planned_in_place(monkeypatch, data, q_heads):
    monkeypatch.setattr(bounded, "LEAST_ROOM", 0)
    model = Model((q_heads, 1), 32)
    scene = make_scene(*data.draw(ragged_batches(model, 3, max_rows=40)), "cpu", model)
    if len(scene.q):
        # As in a prefix cache, which would not hold a block at two places in the forest.
        made = planner_for(scene, cache_tokens=max(scene.plan().stats.distinct, 1))
        assert made.plan_large(*scene.indices(on_device=True)) is made._plan


def test_a_slower_plan_is_taken_where_the_fastest_would_list_too_much(hopper, monkeypatch):
    """Split into segments, each row would list the end of the prefix for itself."""
    monkeypatch.setattr(bounded, "LEAST_ROOM", 0)
    scene = make_scene(*samples(2032, [1] * 64), 1, "cpu", Model((2, 1), 32))
    made = planner_for(scene, deterministic=True)
    assert scene.plan(deterministic=True).stats.loaded > 1.1 * made.room
    plan = made.plan_large(*scene.indices(on_device=True))
    assert plan is made._plan
    scene.check(plan)


def test_a_batch_beyond_the_room_and_any_graph_gets_a_plan_of_its_own(device, monkeypatch):
    monkeypatch.setattr(bounded, "LEAST_ROOM", 0)
    scene = make_scene(*samples(640, [9] * 8), 9, device)
    made = planner_for(scene, graph_tokens=0, max_query_tokens=80)
    assert made.room < scene.lengths.sum()
    plan = made.plan_large(*scene.indices(on_device=True))
    assert plan is not made._plan
    out, _ = scene.check(plan)
    padded, _ = replace(scene, q=torch.cat([scene.q, scene.q[:2]])).run(plan)
    assert torch.equal(padded, torch.cat([out, 0 * out[:2]]))


def test_rows_that_fill_the_room_fit_whatever_their_lengths(kernels):
    """Nothing is shared, the last KV tiles are nearly empty, and a row is longer than expected."""
    scene = make_scene(*samples(0, [1, 65, 257, 65]), 1, kernels)
    made = planner_for(scene, max_seq_len=97)
    assert made.room == scene.lengths.sum()
    plan = made.plan(*scene.indices(on_device=True))
    assert plan.stats.attended == made.room
    scene.check(plan)


def test_a_batch_that_the_cache_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(bounded, "LEAST_ROOM", 0)
    scene = make_scene(*samples(0, [999] * 6), 1, "cpu")
    with pytest.raises(ValueError, match=r"needs a plan of [\d,]+ bytes, but there is room for"):
        planner_for(scene, cache_tokens=16).plan_large(*map(torch.tensor, scene.indices()))
