"""Images, drafters, limits and the log line, on made-up batches and without vLLM."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kvgrove.attn import bounded
from kvgrove.attn.planning import inputs
from kvgrove.integrations.vllm import savings
from kvgrove.integrations.vllm.planning import StepPlanner
from kvgrove.integrations.vllm.savings import SavingsLog
from tests.integrations.runner import BLOCK_SIZE, Model, Runner

MODEL = Model(torch.float16, (4, 2), (32, 32), sinks=True)
TABLE = [[1, 2, 3, 4], [1, 2, 5, 6], [7, 8, 9, 10]]


@pytest.fixture
def device(device, monkeypatch):
    """The interpreter plans as a GPU does."""
    if device.type == "cpu":
        monkeypatch.setattr(inputs, "_is_on", lambda values, _: torch.is_tensor(values))
    torch.manual_seed(0)
    return device


def batch(*extents, **more):
    """Each row's queries are the tokens start:stop. The first two rows share two blocks."""
    slots = [
        TABLE[row][at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE
        for row, extent in enumerate(extents)
        for at in range(*extent)
    ]
    return {
        "block_table": TABLE[: len(extents)],
        "seq_lens": [stop for _, stop in extents],
        "query_start_loc": torch.tensor([0, *(b - a for a, b in extents)]).cumsum(0).tolist(),
        "slot_mapping": slots,
        **more,
    }


def run(runner, rows, step=None):
    runner.load(rows)
    if step:
        runner.planner.replan(step)
    step, tokens = step or runner.plan(len(rows["seq_lens"])), len(rows["slot_mapping"])
    runner.forward(step, tokens)
    runner.check(rows, tokens)
    return step


def prefilled(device, window=None, model=MODEL, **limits):
    runner = Runner(model, window, device, **limits)
    run(runner, batch((0, 40), (32, 36)))
    return runner


@pytest.mark.parametrize(("window", "images"), [(None, True), (12, True), (12, False)])
def test_the_tokens_of_an_image_see_each_other(device, window, images):
    """Gemma 4 has images longer than its window, and layers that ignore them."""
    runner = Runner(replace(MODEL, images=images), window, device)
    spans = {0: [(3, 8), (9, 12), (20, 37)], 1: [(3, 8), (9, 12), (20, 37)], 2: []}
    step = run(runner, batch((0, 40), (32, 41), (0, 5), spans=spans))
    assert bool(step.mm_prefix_range) == images
    step = run(runner, batch((40, 42), (41, 42), spans={0: spans[0], 1: spans[1]}))
    assert not step.mm_prefix_range


def test_a_model_can_keep_a_layer_causal_by_clearing_its_metadata():
    """In vLLM 0.35 every layer of Gemma 4 has `use_mm_prefix`, and so this is how it does."""
    runner = Runner(replace(MODEL, images=True), None, "cpu")
    runner.load(batch((0, 20), spans={0: [(3, 14)]}))
    step = runner.plan(1)
    step.mm_prefix_range = None
    runner.forward(step, 20)
    runner.check(batch((0, 20)), 20)


def with_layers(*changes):
    """A runner for images and a window of 12, which plans for such variants of its layer."""
    runner = Runner(replace(MODEL, images=True), 12, "cpu")
    layers = [SimpleNamespace(**vars(runner.layer) | each) for each in changes]
    runner.planner = StepPlanner(layers, **runner.planner._options)
    return runner


def test_an_image_may_be_longer_than_a_drafters_window():
    """Gemma 4's own drafter does not say that it clamps images, as its target does."""
    runner = with_layers({}, {"mm_prefix_clamp_sliding_window": False, "is_draft_layer": True})
    run(runner, batch((0, 20), spans={0: [(3, 18)]}))


def test_an_image_that_would_override_the_window_is_refused():
    runner = with_layers({"mm_prefix_clamp_sliding_window": False}, {})
    run(runner, batch((0, 20), spans={0: [(3, 14)]}))
    with pytest.raises(ValueError, match="a span of 13 that overrides a window of 12"):
        run(runner, batch((0, 20), spans={0: [(3, 15)]}))


@pytest.mark.parametrize("window", [None, 6])
def test_a_drafters_queries_see_each_other(device, window):
    runner = prefilled(device, window)
    run(runner, batch((40, 46), (36, 42), causal=False))
    run(runner, batch((40, 46), (36, 42)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"causal": False}, "7 non-causal queries in a window of 6; use --attention-backend"),
        ({"causal": torch.tensor([1])}, "causal and non-causal rows in one batch"),
        ({"max_seq_len": 129}, "a row has 129 tokens, but its block table holds 128"),
        ({"num_actual_tokens": 65}, "65 tokens, .* raise --max-num-batched-tokens"),
    ],
)
def test_a_batch_that_would_come_out_wrong_is_refused(changes, message):
    runner = Runner(MODEL, 6, "cpu")
    runner.load(batch((3, 10)))
    with pytest.raises(ValueError, match=message):
        runner.plan(1, **changes)


def test_a_plan_too_large_names_the_flags():
    limits = {"max_rows": 4096, "max_seq_len": 2**24, "cache_tokens": 2**36}
    with pytest.raises(ValueError, match="lower --max-num-seqs or --max-model-len"):
        Runner(MODEL, None, "cpu", **limits)


@pytest.mark.parametrize("causal", [True, False])
def test_a_drafters_step_is_planned_again_from_the_same_tensors(device, causal):
    runner = prefilled(device)
    step = run(runner, batch((40, 41), (36, 37), causal=causal))
    plans = dict(step.plans)
    run(runner, batch((41, 49), (37, 39), causal=causal), step)
    assert step.plans == plans


@pytest.mark.parametrize(
    ("rows", "checking", "can"), [(4096, 0, True), (4097, 0, False), (8, 1, False)]
)
def test_no_graph_is_offered_a_plan_that_the_host_would_make(rows, checking, can, monkeypatch):
    monkeypatch.setenv("KVGROVE_CHECK_INDICES", str(checking))
    assert Runner(MODEL, None, "cpu", max_rows=rows).planner.can_replan == can


def test_batches_beyond_the_room_are_exact_and_their_drafts_are_safe(device, monkeypatch):
    monkeypatch.setattr(bounded, "LEAST_ROOM", 0)
    runner = prefilled(device, cache_tokens=16)
    (planner,) = runner.planner._planners[True].values()
    planner.room = 60
    step = run(runner, batch((40, 41), (36, 37)))
    (plan,) = step.plans.values()
    assert plan.stats.attended == 41 + 37
    runner.planner.replan(step)
    assert plan.stats.attended == 41


def test_decodes_need_no_query_lengths():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.extend(op for each in args if getattr(each, "_base", None) is runner.starts)
            return op(*args, **kwargs or {})

    runner = prefilled("cpu")
    for extents, needed in ((((40, 41), (36, 37)), False), (((41, 41), (37, 38)), True)):
        runner.load(rows := batch(*extents))
        seen = []
        with Ops():
            step = runner.plan(4)
        assert bool(seen) == needed
        runner.forward(step, 4)
        runner.check(rows, 4)


def settle(runner, monkeypatch):
    """A GPU's totals reach the host some time after they are asked for."""
    monkeypatch.setattr(savings, "COPY_SECONDS", 0)
    if runner.table.is_cuda:
        torch.cuda.synchronize()


def test_the_log_has_each_intervals_share_weighted_by_layer(device, monkeypatch):
    lines, runners = (
        [],
        [Runner(MODEL, None, device), Runner(replace(MODEL, dims=(96, 96)), 8, device)],
    )
    log = SavingsLog(lines.append)
    for runner in runners:
        settle(runner, monkeypatch)
        log.follow(*runner.planner.counters.values())
    for steps in ([[(0, 4), (0, 4)]], [[(39, 40), (39, 40)], [(40, 41)]], [], [[(41, 42)]]):
        for runner in runners:
            for extents in steps:
                runner.load(batch(*extents))
                runner.plan(len(extents))
            settle(runner, monkeypatch)
        log.report()
    saved = 32 / (40 + 40 + 41 + 3 * (8 + 8 + 8))
    assert lines == [f"kvgrove: KV reads saved by shared prefixes: {x:.1%}" for x in (saved, 0)]


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("drafting", [False, True])
def test_a_length_that_only_the_device_sees_cut_is_reported(device, drafting, monkeypatch):
    runner = Runner(MODEL, None, device, drafting=drafting)
    settle(runner, monkeypatch)
    runner.load(batch((39, 40), (39, 40)))
    runner.seq_lens[1] = 129

    def two_steps():
        runner.plan(2)
        runner.seq_lens[1] = 40
        settle(runner, monkeypatch)
        runner.plan(2)

    expect, kind = (pytest.warns, UserWarning) if drafting else (pytest.raises, RuntimeError)
    with expect(kind, match="lengths that the rows' blocks cannot hold"):
        two_steps()


@pytest.mark.gpu
def test_a_drafters_graph_plans_for_itself():
    runner = prefilled("cuda")
    step, graph = run(runner, batch((40, 41), (36, 37))), torch.cuda.CUDAGraph()
    run(runner, batch((40, 41), (36, 37)), step)
    with torch.cuda.graph(graph):
        runner.planner.replan(step)
        runner.forward(step, 2)
    for done in range(1, 12):
        runner.load(rows := batch((40 + done, 41 + done), (36 + done, 37 + done)))
        graph.replay()
        runner.check(rows, 2)
