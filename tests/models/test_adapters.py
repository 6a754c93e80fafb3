import shutil
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers

import kvgrove as kg
from tests.tiny import byte_tokenizer, logprob_errors, sampled, tiny

VIRTUAL = {"num_virtual_tokens": 4, "task_type": "CAUSAL_LM"}


def save_lora(folder, path, vocab_size=None):
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False)).eval()
    model.save_pretrained(path, save_embedding_layers=vocab_size is not None)
    return model


@pytest.mark.parametrize("vocab_size", [None, 330])
def test_an_adapters_folder_loads_on_its_base(folder, tmp_path, vocab_size):
    model, state = save_lora(folder, tmp_path, vocab_size), torch.get_rng_state()
    results = kg.LLM(tmp_path, device="cpu").generate("Hi", sampled(logprobs=5))
    assert results[0].prompt_token_ids == byte_tokenizer().encode("Hi")
    assert logprob_errors(model, results).max() < 1e-4
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_an_adapter_gets_its_base_with_or_without_the_vision_tower(tmp_path, loader):
    tiny("qwen3_5").save_pretrained(tmp_path / "base")
    base = getattr(transformers, loader).from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(init_lora_weights=False, target_modules=["in_proj_qkv", "q_proj"])
    (model := peft.get_peft_model(base, lora).eval()).save_pretrained(tmp_path / "adapter")
    llm = kg.LLM(tmp_path / "adapter", device="cpu", max_num_batched_tokens=64)
    assert logprob_errors(model, llm.generate([1, 2, 3], sampled(logprobs=5))).max() < 1e-4


def test_a_folder_may_hold_an_adapter_and_its_base(folder, tmp_path):
    model = save_lora(folder, shutil.copytree(folder, tmp_path / "both"))
    results = kg.LLM(tmp_path / "both", device="cpu").generate("Hi", sampled(logprobs=5))
    assert logprob_errors(model, results).max() < 1e-4


def test_a_tokenizer_saved_with_the_adapter_comes_first(folder, tmp_path):
    save_lora(folder, tmp_path)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "its own"
    tokenizer.save_pretrained(tmp_path)
    assert kg.LLM(tmp_path, device="cpu").get_tokenizer().chat_template == "its own"


@pytest.mark.filterwarnings("ignore:Found missing adapter keys")
def test_an_adapter_that_lacks_weights_is_refused(folder, tmp_path):
    save_lora(folder, tmp_path)
    weights = safetensors.torch.load_file(path := tmp_path / "adapter_model.safetensors")
    weights.popitem()
    safetensors.torch.save_file(weights, path)
    with pytest.raises(ValueError, match="differ in 1 weights"):
        kg.LLM(tmp_path, device="cpu")


def test_an_adapter_is_never_left_out_for_want_of_peft(folder, tmp_path, monkeypatch):
    save_lora(folder, shutil.copytree(folder, tmp_path / "both"))
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="an adapter needs peft: pip install"):
        kg.LLM(tmp_path / "both", device="cpu")


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (peft.PromptTuningConfig(**VIRTUAL), "prompt tuning"),
        (peft.PrefixTuningConfig(**VIRTUAL), "prefix tuning"),
        (peft.LoraConfig(alora_invocation_tokens=[3], task_type="CAUSAL_LM"), "activated LoRA"),
    ],
)
def test_a_method_that_needs_whole_rows_is_refused_by_name(config, name, tmp_path):
    model = peft.get_peft_model(tiny("llama"), config)
    model.save_pretrained(tmp_path)
    for given in (model, tmp_path):
        with pytest.raises(ValueError, match=f"its adapter uses {name}"):
            kg.LLM(given, device="cpu")
    with pytest.raises(TypeError, match=r"pass its \.module$"):
        kg.LLM(torch.nn.DataParallel(model.cpu()))


@pytest.mark.parametrize("method", ["Lily", "Shadow"])
def test_so_is_one_that_mixes_tokens_only_once_it_is_trained(method):
    model = peft.get_peft_model(tiny("llama"), getattr(peft, f"{method}Config")())
    for take in (kg.LLM, kg.share_prefixes):
        with pytest.raises(ValueError, match=f"its adapter uses {method.lower()}"):
            take(model)
