import json
import os

import pytest
from vllm.distributed import cleanup_dist_env_and_memory

from kvgrove.bench import processes, runs
from kvgrove.cli import main
from kvgrove.integrations.vllm.backend import KvgroveImpl
from tests.tiny import byte_tokenizer, tiny
from tests.vllm import stand_ins
from tests.vllm.engines import ON_A_CPU, skip_inspection
from tests.vllm.models import save_model

BACKENDS = "vllm --workload math --workload agents --baseline CUSTOM"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """The engines start in this process. No backend but kvgrove's runs on a CPU."""

    def here(function, *args):
        try:
            return function(*args)
        finally:
            cleanup_dist_env_and_memory()

    monkeypatch.setattr(processes, "in_new_process", here)
    monkeypatch.setattr(runs, "_CHECK", runs.Workload(16, 2, 3, 1, 2))
    monkeypatch.setitem(runs.WORKLOADS, "math", runs.Workload(0, 1, 20, 2, 1))
    monkeypatch.setitem(runs.WORKLOADS, "beams", runs.Workload(0, 1, 20, 2, 1, beams=True))
    skip_inspection(model := save_model("plain", tmp_path / "model"))
    byte_tokenizer().save_pretrained(model)

    def run(words, model=model, **vllm_args):
        name, *rest = f"{words} --repeats 1 --json {tmp_path / 'figures.json'}".split()
        with pytest.raises(SystemExit) as stop:
            main(["bench", name, model, *rest, "--vllm-args", json.dumps(ON_A_CPU | vllm_args)])
        return stop.value.code

    return run


def test_it_times_what_the_context_holds(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "")
    assert command(BACKENDS) == 0
    assert os.environ["NCCL_SOCKET_IFNAME"] == "lo"
    out = capsys.readouterr().out
    figures = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert list(figures) == ["math"]
    speedup = figures["math"]["baseline_seconds"] / figures["math"]["seconds"]
    assert "KVGROVE, s" in out
    assert f"{speedup:.2f}x" in out
    assert "agents is left out: it needs a context of 16,576 tokens." in out


def test_backends_that_disagree_are_not_timed(command, monkeypatch, capsys):
    made, init = [], KvgroveImpl.__init__

    def wrong_in_the_second_engine(impl, *args, **kwargs):
        init(impl, *args, **kwargs)
        made.append(impl)
        impl.scale *= 1 if len(made) <= 2 else 2

    monkeypatch.setattr(KvgroveImpl, "__init__", wrong_in_the_second_engine)
    assert command(BACKENDS) == 1
    assert "kvgrove or CUSTOM is wrong, so it was not timed" in capsys.readouterr().err


def test_llm_and_vllm_search_beams_on_the_same_random_weights(command, tmp_path):
    """With other weights, the two would disagree and not be timed."""
    words = "llm --workload beams --random-weights --seed 1"
    assert command(words, attention_backend="CUSTOM") == 0
    figures = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert list(figures["beams"]["seconds"]) == ["kvgrove", "vllm"]


def test_a_model_with_a_vision_tower_needs_no_processor(command, tmp_path, monkeypatch):
    stand_ins.for_torchvision(monkeypatch)
    tiny("gemma3").save_pretrained(model := str(tmp_path / "gemma"))
    skip_inspection(model)
    assert command("llm --workload math", model, attention_backend="CUSTOM") == 0
    figures = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert list(figures["math"]["seconds"]) == ["kvgrove", "vllm"]
