"""CUDA graphs, planning with no sync, and compiles. These need a real GPU."""

import math
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

import kvgrove as kg
from kvgrove.attn.plan.plan import unwrap
from kvgrove.attn.plan.tables import partial_width
from kvgrove.workloads.batches import REFERENCE_TREES, rollout_batch, tree_batch
from tests.attn.scenes import Model, make_scene, samples

pytestmark = pytest.mark.gpu

MODELS = {
    "plain": Model(dim=128),
    "everything": Model(window=300, fp8=torch.float8_e4m3fn, softcap=9.0, sinks=True),
    "deterministic": Model(dtype=torch.bfloat16, deterministic=True),
    "mla": Model((16, 1), 576, 64, rope=64),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
either_planner = pytest.mark.parametrize("on_device", [False, True], ids=["host", "device"])


@contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def varied_batches(block_size):
    """(rows, lengths, query_lens), with 16 rows and 64 queries at most."""
    yield *samples(448, [64] * 16, block_size), 1
    yield [[0], [1, 2], *[[]] * 14], [3, 20, *[0] * 14], 1
    yield *samples(4096, [1], block_size), 1
    yield *samples(1024, [50, 3, 700, 9], block_size), [50, 0, 4, 9]
    yield *samples(0, [300] * 7, block_size), 2
    yield [], [], 1


def with_full_cache(scene):
    """Finite values in 1,000 blocks, so that other batches can use them."""
    k, v = (torch.randn(1000, *c.shape[1:], device="cuda").to(c.dtype) for c in (scene.k, scene.v))
    return replace(scene, k=k, v=v if scene.model.rope is None else k[..., : v.shape[-1]])


@every_model
@either_planner
def test_one_graph_follows_every_plan(model, on_device):
    fixed = with_full_cache(make_scene([[0]], [1], 1, "cuda", model))
    fixed.q = fixed.q.new_zeros(64, *fixed.q.shape[1:])
    planner = fixed.planner(max_rows=16, max_seq_len=5000, max_query_tokens=64)
    plan = planner.plan(*fixed.indices(on_device))
    fixed.run(plan)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = fixed.run(plan)

    for batch in varied_batches(model.block_size):
        scene = make_scene(*batch, "cuda", model)
        scene = replace(scene, k=fixed.k, v=fixed.v, options=fixed.options)
        tokens, indices = len(scene.q), scene.indices(on_device)
        fixed.q[:tokens] = scene.q
        out.fill_(torch.nan)
        with no_sync():
            planner.plan(*indices)
            graph.replay()
        eager_out, eager_lse = scene.check(None if model.deterministic else plan)
        assert torch.equal(out[:tokens], eager_out)
        assert torch.equal(lse[:tokens], eager_lse)
        assert (out[tokens:] == 0).all()


def test_planning_itself_can_be_captured():
    scene = with_full_cache(make_scene(*samples(512, [40] * 8), 1, "cuda"))
    table, lengths, _ = scene.indices(on_device=True)
    planner, graph = scene.planner(), torch.cuda.CUDAGraph()
    scene.run(planner.plan(table, lengths))
    with torch.cuda.graph(graph):
        out, _ = scene.run(planner.plan(table, lengths))
    lengths -= 70 * torch.arange(8, device="cuda")
    graph.replay()
    scene.lengths = lengths.cpu().numpy()
    torch.testing.assert_close(out, scene.check()[0], atol=1e-3, rtol=0)


def test_a_replayed_call_keeps_its_scratch_space_in_a_graph():
    scene = make_scene(*samples(4096, [40, 7]), 1, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        plan = scene.plan()
        expected, _ = scene.check(plan)
        partial_bytes = 4 * unwrap(plan).layout.partials * partial_width(8, 64)
        assert partial_bytes
        assert len(unwrap(plan).launches) == 1
        with torch.cuda.graph(graph, stream=stream):
            outs = [scene.run(plan)[0] for _ in range(2)]
        others = [scene.q.new_zeros(partial_bytes // 2) for _ in range(8)]
        graph.replay()
        assert all(torch.equal(out, expected) for out in outs)
        assert not any(other.any() for other in others)


@either_planner
def test_back_to_back_plans_behind_a_busy_gpu(on_device):
    scene = make_scene([[0, 1, 2], [3, 4, 5]], [40, 40], 1, "cuda")
    scene.q.zero_()
    planner, table = scene.planner(), scene.indices(on_device)[0]
    scene.run(planner.plan(table, [1, 1]))
    torch.cuda._sleep(100_000_000)
    with no_sync():
        lses = [scene.run(planner.plan(table, lengths))[1] for lengths in ([5, 40], [40, 5])]
    assert lses[0][:, 0].tolist() == pytest.approx([math.log(5), math.log(40)])
    assert lses[1][:, 0].tolist() == pytest.approx([math.log(40), math.log(5)])


@pytest.mark.parametrize("name", [*REFERENCE_TREES[3::2], "rollouts", "2,4096_64,3"])
def test_large_batches_planned_on_the_device_with_no_sync(name):
    batch = rollout_batch(16, 16, 16) if name == "rollouts" else tree_batch(name, 16)
    query_lens = np.random.default_rng(0).choice([1, 1, 1, 4, 40], len(batch.lengths))
    scene = make_scene(batch.table.tolist(), batch.lengths.tolist(), query_lens, "cuda")
    table, lengths, counts = scene.indices(on_device=True)
    scene.run(scene.plan(on_device=True))
    with no_sync():
        plan = kg.plan(table, lengths, query_lens=counts, **scene.model.planning())
        scene.run(plan)
    scene.check(plan)


@every_model
def test_after_warmup_no_batch_compiles(model, monkeypatch):
    from triton import knobs

    from kvgrove.attn.backends.hopper import compile as hopper

    model = replace(model, heads=(3 * model.heads[1], model.heads[1]))  # which no other test has
    first = make_scene([[0]], [1], 1, "cuda", model)
    caches = (first.k, first.v) if model.rope is None else first.k[:, :, 0].split([512, 64], -1)
    layer = {name: first.options.get(name) for name in ("softcap", "sinks")}
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **hook: compiled.append(1))
    kg.warmup(**model.planning(), dtype=model.dtype, caches=caches, **layer)
    assert compiled

    compiled.clear()
    built = hopper.build.cache_info().misses
    for batch in varied_batches(model.block_size):
        scene = make_scene(*batch, "cuda", model)
        for plan in (scene.plan(), scene.plan(on_device=True)):
            scene.run(plan, return_lse=False)
            kg.merge_states(*scene.run(plan), *scene.run(plan))
    assert not compiled
    assert hopper.build.cache_info().misses == built


@every_model
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_later_layers_skip_the_checks_and_use_their_own_tensors(model, scale):
    first = with_full_cache(make_scene(*samples(1024, [50, 3], model.block_size), 2, "cuda", model))
    second = replace(with_full_cache(first), q=-first.q)
    second.options = {k: 2 * v if torch.is_tensor(v) else v for k, v in first.options.items()}
    options = {"scale": scale} if model.rope is None else {}
    plan = first.plan()
    first.run(plan, **options)
    assert len(unwrap(plan).launches) == (options.get("scale", 1) > 0)
    expected = second.run(second.plan(), **options)
    assert all(map(torch.equal, second.run(plan, **options), expected))
    for _ in range(2):
        out = torch.empty_like(expected[0])
        assert second.run(plan, out=out, return_lse=False, **options) is out
        assert torch.equal(out, expected[0])
    with pytest.raises(ValueError, match="has only 2 blocks"):
        replace(second, k=second.k[:2]).run(plan, **options)
