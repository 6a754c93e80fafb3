import json
import sys

import pytest

from kvgrove.bench.score import TOYS, WORKLOADS, Case, Ours, time_scorer
from tests.tiny import count_tokens, tiny

TOY = ("bench", "score", "--layers", 1, "--hidden-size", 512, "--vocab-size", 256, "--repeats", 1)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_reports_every_contender(kvgrove_command, tmp_path, place):
    path, peers = tmp_path / "figures.json", ("--peer", "prefill", "--peer", "transformers")
    options = ("--workload", "few-shot", "--device", place, "--json", path)
    outcome = kvgrove_command(*TOY, *peers, *options)
    assert outcome.code == 0, outcome.err
    figures = json.loads(path.read_text())["results"]["few-shot"]
    for peer in ("prefill", "transformers"):
        ratio = figures[peer]["seconds"] / figures["kvgrove"]["seconds"]
        assert figures[f"speedup_over_{peer}"] == ratio
        assert f"over {peer}: {ratio:.2f}x" in outcome.out


def test_the_workloads_count_their_distinct_tokens():
    counts = {name: workload.distinct_tokens for name, workload in WORKLOADS.items()}
    assert counts == {"long": 17_408, "few-shot": 33_792}


@pytest.mark.parametrize("name", TOYS)
def test_no_run_finds_the_last_ones_tokens_cached(name):
    model, workload = tiny("llama", max_position_embeddings=512, vocab_size=2048), TOYS[name]
    case, ours = Case(model, workload, seed=0), Ours(model)
    counts = count_tokens(ours.llm)
    time_scorer("kvgrove", ours, case, repeats=2)
    assert sum(counts) == 3 * (
        workload.distinct_tokens - workload.pairs
    )  # last tokens are not read
    counts.clear()
    ours.time_prefill(case, repeats=2)
    assert sum(counts) == 3 * workload.distinct_tokens


def test_the_benchmark_times_no_wrong_engine(kvgrove_command, monkeypatch):
    score = Ours.score
    monkeypatch.setattr(Ours, "score", lambda self, case: score(self, case)[::-1])
    outcome = kvgrove_command(*TOY, "--device", "cpu", "--peer", "none")
    assert "kvgrove is wrong, so it was not timed" in outcome.err
    assert "a second" not in outcome.out


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--peer", "vllm"), "--peer vllm needs vllm"),
        (("--vllm-args", "eager"), "--vllm-args must be a JSON object"),
        (("--hidden-size", 100), "--hidden-size must be a multiple of 512"),
    ],
)
def test_bad_options_are_refused(kvgrove_command, monkeypatch, args, message):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert message in kvgrove_command(*TOY, *args).err
