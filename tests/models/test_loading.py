import json
import shutil
from types import MethodType

import pytest
import torch

import kvgrove as kg
from kvgrove.engine.graphs import DecodeGraphs
from tests.tiny import logprob_errors, sampled, tiny


def run(llm):
    return llm.generate([1, 2, 3], sampled(n=2, logprobs=0))


def compile_in_place(model):
    model.compile(backend="eager")


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="eager")


def compile_a_layer(model):
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")


def patch_layers(model):
    for layer in model.model.layers:
        layer.forward = MethodType(type(layer).forward, layer)


def autocast_as_accelerate_does(model):
    model._original_forward = model.forward
    model.forward = MethodType(torch.autocast("cpu")(type(model).forward), model)


@pytest.mark.parametrize(
    "prepare",
    [compile_in_place, compile_forward, compile_a_layer, patch_layers, autocast_as_accelerate_does],
)
def test_a_model_that_a_trainer_has_prepared_runs(llama, prepare):
    prepare(model := tiny("llama"))
    llm = kg.LLM(model, block_size=2)
    assert logprob_errors(llama, run(llm)).max() < 1e-4
    assert run(llm)[0].num_cached_tokens == 2


def test_a_forward_that_hides_the_old_one_is_refused_by_name():
    model = tiny("llama")
    hidden = {"forwards": [model.forward]}

    def trainers_forward(**kwargs):
        return hidden["forwards"][0](**kwargs)

    model.forward = trainers_forward
    with pytest.raises(ValueError, match="wrapped by trainers_forward on the model"):
        kg.LLM(model)


def test_a_wrapper_is_refused_with_the_way_in(llama):
    with pytest.raises(TypeError, match=r"got DataParallel: pass its \.module$"):
        kg.LLM(torch.nn.DataParallel(tiny("llama")))
    with pytest.raises(TypeError, match=r"tokenizer must be .* got dict"):
        kg.LLM(llama, tokenizer={})


def test_the_engine_outlives_inference_mode(llama, monkeypatch):
    monkeypatch.setattr(DecodeGraphs, "_capture", lambda self, call, size: call)
    with torch.inference_mode():
        llm = kg.LLM(llama, max_num_seqs=2)
        llm._engine.runner.graphs = DecodeGraphs(2)
        run(llm)
    assert logprob_errors(llama, run(llm)).max() < 1e-4


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_hidden_layers": 3}, "lacks 9 of its weights"),
        ({"intermediate_size": 100}, "mismatched"),
        ({"num_attention_heads": 7}, "attention heads"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(copied, settings, message):
    path = copied / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(ValueError, match=f"cannot load the model .*{message}"):
        kg.LLM(copied, device="cpu")


def test_a_damaged_file_is_named(copied):
    (copied / "tokenizer.json").write_text("{}")
    with pytest.warns(UserWarning, match="cannot load the tokenizer") as caught:
        kg.LLM(copied, device="cpu")
    assert __file__ in [warning.filename for warning in caught]
    (copied / "model.safetensors").write_text("cut short")
    with pytest.raises(ValueError, match=r"cannot load the model .*header"):
        kg.LLM(copied, device="cpu")
