"""`Planner`: one buffer and one launch for batch after batch."""

from dataclasses import replace

import pytest
import torch
from numba.core.event import install_recorder

import kvgrove as kg
from kvgrove.attn.plan.plan import unwrap
from tests.attn.scenes import Model, make_scene, samples

pytestmark = pytest.mark.usefixtures("small_gpu")


def replan(scene, planner, on_device):
    """What a graph keeps of a launch must not change: the buffer, its layout and the grids."""
    plan = planner.plan(*scene.indices(on_device))
    scene.check(plan)
    return (
        plan,
        unwrap(plan).buffer.data_ptr(),
        unwrap(plan).layout._replace(least_tokens=0, max_block=0),
    )


def test_a_small_batch_runs_nothing_left_over_from_a_large_one(kernels):
    large = make_scene(*samples(448, [64] * 6), 1, kernels)
    small = make_scene([[0], [1, 2], *[[]] * 4], [3, 20, *[0] * 4], 1, kernels)
    planner = large.planner()
    turns = [(large, False), (small, True), (large, True), (small, False)]
    assert len({replan(scene, planner, on_device) for scene, on_device in turns}) == 1


@pytest.mark.parametrize("on_device", [False, True])
def test_a_graph_too_small_for_the_padding_rows_still_gives_the_real_ones(kernels, on_device):
    scene = make_scene([range(100), range(100, 200), [], []], [1600, 1600, 0, 0], 1, kernels)
    plan = scene.planner().plan(*scene.indices(on_device))
    expected, _ = scene.check(plan)
    unwrap(plan).layout = unwrap(plan).layout._replace(least_tokens=0)  # a replay checks nothing
    assert torch.equal(kg.attention(scene.q[:2], scene.k, scene.v, plan), expected[:2])


def test_spare_tokens_give_zero(device):
    scene = make_scene(*samples(128, [3, 20]), [2, 1], device)
    padded = replace(scene, q=torch.cat([scene.q, scene.q * torch.nan]))
    plan = scene.planner().plan(*scene.indices())
    (out, lse), (expected, _) = padded.run(plan), scene.check(plan)
    assert torch.equal(out[:3], expected)
    assert (out[3:] == 0).all()
    assert (lse[3:] == -torch.inf).all()
    sinks = torch.arange(8.0, device=device)
    torch.testing.assert_close(padded.run(plan, sinks=sinks)[1][3:], sinks.expand(3, 8))


@pytest.mark.parametrize(
    ("room", "message"),
    [
        ({"max_rows": 1}, "has 2 rows, but this Planner's max_rows is 1"),
        (
            {"max_seq_len": 140},
            "148 tokens in its longest row, but this Planner's max_seq_len is 140",
        ),
        ({"max_query_tokens": 2}, "has 3 queries, but this Planner's max_query_tokens is 2"),
    ],
)
def test_over_capacity_is_refused_and_the_last_plan_stands(device, room, message):
    scene = make_scene(*samples(128, [3, 20]), [2, 1], device)
    first, _ = scene.select([0])
    planner = scene.planner(**room)
    plan = planner.plan(*first.indices())
    for table in (scene.table, scene.indices(on_device=True)[0]):
        with pytest.raises(ValueError, match=message):
            planner.plan(table, scene.lengths, scene.query_lens)
    first.check(plan)


def test_q_must_cover_the_batch_and_fit_the_capacity(device):
    scene = make_scene(*samples(128, [3, 20]), [2, 1], device)
    plan = scene.planner().plan(*scene.indices())
    for q in (scene.q[:2], scene.q.repeat(3, 1, 1)):
        with pytest.raises(ValueError, match=f"q must have 3 to 8 tokens, got {len(q)}"):
            kg.attention(q, scene.k, scene.v, plan)


def test_one_made_in_inference_mode_plans_outside_it(device):
    scene = make_scene([[0]], [5], 1, device)
    with torch.inference_mode():
        planner = scene.planner()
    scene.check(planner.plan(*scene.indices()))


def test_a_capacity_too_large_for_any_plan(device):
    with pytest.raises(ValueError, match="262,144 rows of up to 16,777,216 tokens need a plan of"):
        make_scene([[0]], [5], 1, device).planner(max_rows=2**18, max_seq_len=2**24)


@pytest.mark.parametrize(
    "model", [Model(deterministic=True), Model((4, 1), 576, rope=64)], ids=["plain", "mla"]
)
def test_warmup_compiles_the_planner_and_leaves_the_cache_alone(device, model):
    scene = make_scene(*samples(512, [3, 20]), [2, 1], device, model)
    caches = (scene.k, scene.v) if model.rope is None else scene.k[:, :, 0].split([512, 64], -1)
    before = scene.k.clone()
    kg.warmup(**model.planning(), caches=caches)
    torch.testing.assert_close(scene.k, before, atol=0, rtol=0, equal_nan=True)
    with install_recorder("numba:compile") as compiles:
        scene.plan(), scene.planner().plan(scene.table.tolist(), scene.lengths, scene.query_lens)
    assert not compiles.buffer
