import json
import re
import sys
from unittest.mock import Mock

import pytest
import torch

import kvgrove as kg
from kvgrove.bench import llm, processes, runs
from kvgrove.cli import bench_runs
from kvgrove.models.loading import load
from tests.tiny import END, byte_tokenizer, tiny


@pytest.fixture
def command(kvgrove_command, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.setattr(processes, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(runs, "_CHECK", runs.Workload(16, 2, 3, 1, 3))
    monkeypatch.setitem(runs.WORKLOADS, "math", runs.Workload(0, 2, 20, 2, 5))
    monkeypatch.setitem(runs.WORKLOADS, "beams", runs.Workload(4, 2, 20, 2, 2, beams=True))
    return lambda *more: kvgrove_command("bench", "llm", folder, "--workload", "math", *more)


def test_every_feature_is_timed_with_its_settings(command, tmp_path, monkeypatch):
    probes, probe = [], runs.Driver.probe

    def noting(self, **sampling):
        probes.append(probe(self, **sampling))
        return probes[-1]

    monkeypatch.setattr(runs.Driver, "probe", noting)
    features = [word for name in llm.FEATURES for word in ("--with", name)]
    more = ("--workload", "beams", "--workload", "agents", "--repeats", 1)
    outcome = command(*features, *more, "--json", path := tmp_path / "figures.json")
    assert outcome.code == 0, outcome.err
    assert "agents is left out" in outcome.out
    figures = json.loads(path.read_text())["results"]
    assert list(figures["beams"]["seconds"]) == ["kvgrove"]
    seconds = figures["math"]["seconds"]
    assert list(seconds) == ["kvgrove", *llm.FEATURES]
    assert re.search(f"penalty.*{seconds['penalty'] / seconds['kvgrove']:.2f}x", outcome.out)
    plain, streamed, _, *lists = ([each.outputs[0].token_ids for each in some] for some in probes)
    assert streamed == plain
    assert {tuple(tokens[:2]) for some in lists for tokens in some} == {(58, 1)}  # ["


def test_no_wrong_engine_is_timed(command, monkeypatch):
    monkeypatch.setattr(llm, "LLM", lambda model, tokenizer: kg.LLM(tiny("qwen2").to(model.device)))
    assert "kvgrove is wrong, so it was not timed" in command().err


def test_figures_outlive_a_vllm_that_fails(command, tmp_path, monkeypatch):
    monkeypatch.setattr(bench_runs, "require", Mock())
    monkeypatch.setattr(bench_runs, "version", lambda package: "0")
    monkeypatch.setattr(llm, "time_backend", Mock(side_effect=ValueError("vLLM did not start")))
    outcome = command("--vllm", "--json", path := tmp_path / "figures.json")
    assert outcome.code == 1
    assert "vLLM did not start" in outcome.err
    seconds = json.loads(path.read_text())["results"]["math"]["seconds"]
    assert f"math, kvgrove: {seconds['kvgrove']:.2f} s" in outcome.out


def test_json_without_a_tokenizer_is_refused_first(llama, kvgrove_command, command, tmp_path):
    llama.save_pretrained(tmp_path)
    outcome = kvgrove_command("bench", "llm", tmp_path, "--with", "json", "--random-weights")
    assert f"JSON needs a tokenizer, and {tmp_path} has none" in outcome.err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("--vllm",), "--vllm needs vllm"),
        (("--vllm-args", '{"model": "x"}'), "--vllm-args cannot set model: MODEL does"),
    ],
)
def test_bad_options_are_refused(command, args, message):
    assert message in command(*args).err


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl"])
def test_random_weights_have_the_dtype_and_tokenizer_of_a_model_with_a_tower(family, tmp_path):
    config = tiny(family).config
    config.dtype, config.text_config.dtype = torch.float16, None
    config.quantization_config = {"quant_method": "fp8"}
    for each in (config, byte_tokenizer()):
        each.save_pretrained(tmp_path)
    model = llm._random_model(Mock(model=str(tmp_path), seed=0))
    assert model.dtype == torch.float16
    assert "quantization_config" not in model.config.to_dict()
    assert load(model, "auto", None, None).tokenizer.eos_token_id == END
