"""The backend's own code on batches that vLLM made, without vLLM."""

import pytest
import torch

from tests.integrations import recording
from tests.integrations.runner import MAX_ROWS, Model, Runner

GRAPH_SIZES = (64, 16, 8, 4, 2, 1)
MODELS = {
    "plain": Model(torch.bfloat16, (32, 8), (128, 128)),
    "fp8": Model(
        *(torch.float16, (8, 2), (64, 64), "fp8"),
        head_major=True,
        softcap=2.0,
        sinks=True,
        scale_shape=(2,),
    ),
    "narrow-v": Model(torch.float16, (3, 1), (96, 64), "fp8_e5m2", deterministic=True),
}


@pytest.fixture(autouse=True)
def as_in_vllm():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def batches(window):
    """Each recorded batch, with the size of the graph that would run it."""
    found = [batch for batch in recording.read() if batch["window"] == window]
    assert len(found) > 20
    return [(b, min(n for n in GRAPH_SIZES if n >= b["query_start_loc"][-1])) for b in found]


def placeholder(tokens):
    """What vLLM captures with: even rows that hold only their queries, all in block 0."""
    rows = min(tokens, MAX_ROWS)
    return {
        "block_table": [[0]] * rows,
        "seq_lens": [tokens // rows] * rows,
        "query_start_loc": [*range(0, tokens + 1, tokens // rows)],
        "slot_mapping": [-1] * tokens,
    }


@pytest.mark.parametrize("window", [24, None])
@pytest.mark.parametrize("name", MODELS)
def test_eagerly(name, window):
    """A full graph pads rows and tokens. A piecewise one pads only tokens."""
    runner = Runner(MODELS[name], window, "cpu")
    for index, (batch, size) in enumerate(batches(window)):
        runner.load(batch)
        runner.forward(
            runner.plan(min(size, MAX_ROWS) if index % 2 else len(batch["seq_lens"])), size
        )
        runner.check(batch, size)


@pytest.mark.parametrize("window", [24, None])
def test_the_step_made_for_capture_follows_later_batches(window, device):
    """That is all a graph has."""
    runner = Runner(MODELS["fp8"], window, device)
    runner.load(placeholder(4))
    step = runner.plan(4)
    runner.forward(step, 4)
    for batch, size in batches(window)[:4]:
        runner.load(batch)
        runner.plan(min(size, MAX_ROWS))
        runner.forward(step, size)
        runner.check(batch, size)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [24, None])
@pytest.mark.parametrize("name", MODELS)
def test_in_cuda_graphs_without_waiting_for_the_gpu(name, window):
    served = {"max_rows": 1024, "max_query_tokens": 8192, "max_seq_len": 32768}
    runner = Runner(MODELS[name], window, "cuda", **served if name == "plain" else {})
    graphs, pool = {}, torch.cuda.graph_pool_handle()
    for size in GRAPH_SIZES:
        runner.load(placeholder(size))
        runner.forward(runner.plan(min(size, MAX_ROWS)), size)
        step, graphs[size] = runner.plan(min(size, MAX_ROWS)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[size], pool):
            runner.forward(step, size)

    for index, (batch, size) in enumerate(batches(window)):
        runner.load(batch)
        torch.cuda.set_sync_debug_mode("error")
        try:
            if index % 5 == 4:  # as between the pieces of a piecewise graph
                runner.forward(runner.plan(len(batch["seq_lens"])), size)
            else:
                runner.plan(min(size, MAX_ROWS))
                graphs[size].replay()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        runner.check(batch, size)
