import json
from unittest.mock import Mock

import pytest

from kvgrove.bench.generate import Workload, busy_times, idle_share, time_generate_batch
from kvgrove.engine.planning import Planning

TOY = ("--prompts", 2, "--prompt-tokens", 130, "-n", 3, "--new-tokens", 6, "--layers", 1)
TOY += ("--hidden-size", 512, "--vocab-size", 256)


@pytest.mark.parametrize(
    ("place", "samples"), [("cpu", 3), pytest.param("cuda", 192, marks=pytest.mark.gpu)]
)
def test_the_benchmark_reports_every_contender(kvgrove_command, tmp_path, place, samples):
    """A GPU shares only once it has more rows than multiprocessors to read them."""
    path = tmp_path / "figures.json"
    options = ("-n", samples, "--device", place, "--json", path)
    outcome = kvgrove_command("bench", "generate", *TOY, *options)
    assert outcome.code == 0, outcome.err
    figures = json.loads(path.read_text())["results"]
    ours, unshared = figures["kvgrove"], figures["unshared"]
    assert ours["tokens_per_second"] * ours["seconds"] == pytest.approx(2 * samples * 6)
    assert ours["reads_saved"] > 0.5
    assert unshared["reads_saved"] == 0
    assert f"generate_batch: {figures['speedup_over_transformers']:.2f}x" in outcome.out
    assert 0 < figures["idle_share"] < 1


def test_the_benchmark_builds_a_hybrid(kvgrove_command):
    options = ("--layers", 2, "--shape", "qwen3.5-4b", "--device", "cpu", "--peer", "none")
    outcome = kvgrove_command("bench", "generate", *TOY, *options)
    assert outcome.code == 0, outcome.err
    assert "tokens a second" in outcome.out


def test_the_benchmark_times_no_wrong_engine(kvgrove_command, monkeypatch):
    fresh = Planning.fresh

    def forgetful(self, batch, stats=None):
        if stats is not None:
            batch.seq_lens[:] = 1
        return fresh(self, batch, stats)

    monkeypatch.setattr(Planning, "fresh", forgetful)
    outcome = kvgrove_command("bench", "generate", *TOY, "--device", "cpu", "--peer", "none")
    assert "kvgrove is wrong, so it was not timed" in outcome.err


def test_the_benchmark_says_when_generate_batch_has_no_memory(llama, monkeypatch):
    monkeypatch.setattr(type(llama), "generate_batch", Mock(side_effect=MemoryError))
    with pytest.raises(ValueError, match="generate_batch could not start"):
        time_generate_batch(llama, Workload(1, 4, 1, 2), seed=0)


def test_a_kernel_is_not_charged_for_waiting_on_an_earlier_one():
    activity = [("merge", 1, 6), ("attend", 0, 5), ("copy", 2, 3), ("merge", 8, 10)]
    assert busy_times(activity) == {"attend": 5, "merge": 3, "copy": 0}


def test_idle_time_is_what_no_kernel_covers():
    assert idle_share([("b", 1, 2), ("a", 0, 5), ("c", 4, 6), ("d", 8, 10)]) == 0.2
