"""What only a real GPU can show: full-size batches, streams and graphs."""

import math

import pytest
import torch

import kvgrove as kg
from kvgrove.attn.plan.plan import unwrap
from kvgrove.bench.reference import exact_attention
from kvgrove.workloads.batches import REFERENCE_TREES
from tests.attn.scenes import decode_scene, tree_scene

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tree", REFERENCE_TREES)
def test_reference_trees(tree):
    scene = tree_scene(tree, "cuda", block_size=32, heads=(64, 8), dim=128)
    out, _ = scene.check()
    exact, _ = exact_attention(scene.q, scene.k, scene.v, scene.table, scene.lengths)
    assert (out - exact).abs().max() < 0.01

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(scene.run(out=out.clone())[0], out)
    assert torch.cuda.max_memory_allocated() - before < 128 * 2**20


def test_a_second_plan_leaves_a_queued_upload_alone():
    scene = decode_scene([[0, 1, 2], [3, 4, 5]], [40, 40], "cuda")
    scene.q.zero_()
    scene.run()
    torch.cuda._sleep(100_000_000)
    lses = [scene.run(scene.plan(seq_lens=lengths))[1] for lengths in ([5, 40], [40, 5])]
    assert lses[0][:, 0].tolist() == pytest.approx([math.log(5), math.log(40)])
    assert lses[1][:, 0].tolist() == pytest.approx([math.log(40), math.log(5)])


def test_planning_and_attending_never_wait_for_the_gpu():
    scene = tree_scene("1,8_2048,30", "cuda")
    expected, _ = scene.check()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = scene.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected)


@pytest.mark.parametrize("tokens", [40, 200_000, 400_000])  # uploads small, near 64 KiB, and pinned
def test_plans_are_uploaded_whole_behind_a_busy_stream(tokens):
    table = torch.arange(2 * -(-tokens // 32)).view(2, -1)
    shape = {"num_q_heads": 8, "num_kv_heads": 2, "head_dim": 128, "block_size": 32}

    def plans():
        return [kg.plan(table + first, [tokens, 5], **shape) for first in range(3)]

    expected = [
        unwrap(plan).buffer.cpu() for plan in plans()
    ]  # and their memory is ready for reuse
    torch.cuda._sleep(1_000_000_000)
    queued = plans()
    assert not torch.cuda.current_stream().query()
    assert all(map(torch.equal, (unwrap(plan).buffer.cpu() for plan in queued), expected))


def test_layers_in_a_graph_see_each_others_output():
    """Kernels overlap on Hopper, and must still wait for the data that they depend on."""
    scene = tree_scene("1,8_2048,30", "cuda")
    plan = scene.plan()

    def layers(between):
        hidden = scene.q
        for _ in range(8):
            hidden = kg.attention(hidden, scene.k, scene.v, plan, scale=4.0)
            between()
        return hidden

    layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layers(lambda: None)
    for _ in range(3):
        scene.q.normal_()
        graph.replay()
        assert torch.equal(out, layers(torch.cuda.synchronize))


def test_one_plan_serves_two_streams_at_once():
    scene = tree_scene("1,8_2048,30", "cuda")
    plan, queries = scene.plan(), [scene.q, -scene.q]
    expected = [kg.attention(q, scene.k, scene.v, plan) for q in queries]
    torch.cuda.synchronize()
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            outs.append(kg.attention(queries[turn % 2], scene.k, scene.v, plan))
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, expected * 10))


def test_a_plan_for_the_gpu_refuses_cpu_tensors():
    scene = tree_scene("2_20", "cpu")
    with pytest.raises(ValueError, match="q must be on the plan's device, cuda:0, got cpu"):
        scene.run(scene.plan(device="cuda"))


def test_a_plan_freed_while_another_stream_needs_it_is_not_overwritten():
    scene = tree_scene("1,8_2048,30", "cuda")
    plan, side = scene.plan(), torch.cuda.Stream()
    expected, _ = scene.run(plan)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        scene.run(plan)  # so that the next call finds its memory without waiting
        torch.cuda._sleep(1_000_000_000)
        out, _ = scene.run(plan)
    address = unwrap(plan).buffer.data_ptr()
    del plan
    assert unwrap(scene.plan()).buffer.data_ptr() != address
    side.synchronize()
    assert torch.equal(out, expected)
