"""What only a real GPU can show: full-size batches, streams and graphs."""

import math

import pytest
import torch

import kvgrove as kg
from kvgrove.attn.plan.plan import unwrap
from kvgrove.bench.reference import exact_attention
from kvgrove.workloads.batches import REFERENCE_TREES
from tests.attn.problems import make_problem, tree_problem

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tree", REFERENCE_TREES)
def test_reference_trees(tree):
    problem = tree_problem(tree, "cuda", block_size=32, heads=(64, 8), dim=128)
    out, _ = problem.check()
    exact, _ = exact_attention(problem.q, problem.k, problem.v, problem.table, problem.lengths)
    assert (out - exact).abs().max() < 0.01

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(problem.run(out=out.clone())[0], out)
    assert torch.cuda.max_memory_allocated() - before < 128 * 2**20


def test_a_second_plan_leaves_a_queued_upload_alone():
    problem = make_problem([[0, 1, 2], [3, 4, 5]], [40, 40], "cuda")
    problem.q.zero_()
    problem.run()
    torch.cuda._sleep(100_000_000)
    lses = [problem.run(problem.plan(seq_lens=lengths))[1] for lengths in ([5, 40], [40, 5])]
    assert lses[0][:, 0].tolist() == pytest.approx([math.log(5), math.log(40)])
    assert lses[1][:, 0].tolist() == pytest.approx([math.log(40), math.log(5)])


def test_planning_and_attending_never_wait_for_the_gpu():
    problem = tree_problem("1,8_2048,30", "cuda")
    expected, _ = problem.check()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out, _ = problem.run()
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
    problem = tree_problem("1,8_2048,30", "cuda")
    plan = problem.plan()

    def layers(between):
        hidden = problem.q
        for _ in range(8):
            hidden = kg.attention(hidden, problem.k, problem.v, plan, scale=4.0)
            between()
        return hidden

    layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layers(lambda: None)
    for _ in range(3):
        problem.q.normal_()
        graph.replay()
        assert torch.equal(out, layers(torch.cuda.synchronize))


def test_one_plan_serves_two_streams_at_once():
    problem = tree_problem("1,8_2048,30", "cuda")
    plan, queries = problem.plan(), [problem.q, -problem.q]
    expected = [kg.attention(q, problem.k, problem.v, plan) for q in queries]
    torch.cuda.synchronize()
    streams, outs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(20):
        with torch.cuda.stream(streams[turn % 2]):
            outs.append(kg.attention(queries[turn % 2], problem.k, problem.v, plan))
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, expected * 10))


def test_a_plan_for_the_gpu_refuses_cpu_tensors():
    problem = tree_problem("2_20", "cpu")
    with pytest.raises(ValueError, match="q must be on the plan's device, cuda:0, got cpu"):
        problem.run(problem.plan(device="cuda"))


def test_a_plan_freed_while_another_stream_needs_it_is_not_overwritten():
    problem = tree_problem("1,8_2048,30", "cuda")
    plan, side = problem.plan(), torch.cuda.Stream()
    expected, _ = problem.run(plan)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        problem.run(plan)  # so that the next call finds its memory without waiting
        torch.cuda._sleep(1_000_000_000)
        out, _ = problem.run(plan)
    address = unwrap(plan).buffer.data_ptr()
    del plan
    assert unwrap(problem.plan()).buffer.data_ptr() != address
    side.synchronize()
    assert torch.equal(out, expected)
