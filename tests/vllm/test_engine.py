import json
import os

import pytest
from transformers import AutoTokenizer

from tests.integrations import recording
from tests.vllm import stand_ins
from tests.vllm.engines import (
    assert_as_in_transformers,
    engine,
    generate,
    notes,
    preemptions,
)
from tests.vllm.models import Fp8Cache, prompt_tree, save_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm2_with_a_tree_of_prompts_many_samples_and_preemption():
    story = (
        "The lighthouse stood on a rock two miles from the village. Its keeper rowed ashore on "
        "Mondays for bread, lamp oil and letters, and rowed back before the tide turned. "
    )
    storm = "One winter a storm kept him on the rock for three weeks, and his oil ran low. "
    texts = [f"{story}{storm}So he", f"{story}{storm}In the village,", f"{story}His dog", "To be"]
    prompts = AutoTokenizer.from_pretrained(SMOL)(texts).input_ids
    with engine(SMOL, num_gpu_blocks_override=9) as llm:
        results = generate(llm, prompts, 12)
        samples = generate(llm, prompts[:1], 4, n=3, temperature=0.01, seed=0)  # 0 needs n=1
        assert notes(llm)[-1]["tokens_saved"] >= 48
    assert preemptions(results) > 0
    assert len(samples[0].outputs) == 3
    assert_as_in_transformers(SMOL, results + samples)


@pytest.mark.parametrize(
    ("feature", "options"),
    [
        ("sinks", {"enable_prefix_caching": False, "block_size": 64}),
        ("soft-cap", {"disable_hybrid_kv_cache_manager": True, "block_size": 48}),
        ("chunks", {"max_num_seqs": 2}),
        ("shared-kv", {}),
        ("shared-kv", {"kv_sharing_fast_prefill": True}),
    ],
    ids=str,
)
def test_features_of_models(feature, options, tmp_path):
    model = save_model(feature, tmp_path)
    with engine(model, **options) as llm:
        results = generate(llm, prompt_tree(), 6)
    assert_as_in_transformers(model, results)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_every_cache_layout(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", layout)
    model = save_model("sinks", tmp_path)
    with engine(model, disable_hybrid_kv_cache_manager=True) as llm:
        assert llm.llm_engine.vllm_config.cache_config.get_resolved_kv_cache_layout().name == layout
        results = generate(llm, prompt_tree()[:2], 2)
    assert_as_in_transformers(model, results)


def test_samples_that_part_ways_through_the_triton_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGROVE_BACKEND", "triton")
    model = save_model("sinks", tmp_path)
    with engine(model) as llm:
        results = generate(llm, prompt_tree()[1:3], 3, n=2, temperature=1, seed=0)
    assert len({tuple(output.token_ids) for output in results[0].outputs}) == 2
    assert_as_in_transformers(model, results, greedy=False)


def test_an_fp8_cache(tmp_path):
    model = save_model("sinks", tmp_path)
    with engine(model, kv_cache_dtype="fp8") as llm:
        results = generate(llm, prompt_tree(), 4)
    assert_as_in_transformers(model, results, cache=Fp8Cache)


def test_a_hybrid_of_attention_and_linear_layers(tmp_path, monkeypatch):
    stand_ins.for_torchvision(monkeypatch)
    stand_ins.for_gated_delta_nets(monkeypatch)
    model = save_model("hybrid", tmp_path)
    with engine(model, enable_prefix_caching=True) as llm:
        results = generate(llm, prompt_tree()[:1], 2) + generate(llm, prompt_tree()[1:], 4)
        assert notes(llm)[-1]["tokens_saved"] > 0
    assert_as_in_transformers(model, results)


def test_two_tensor_parallel_ranks(tmp_path):
    model = save_model("sinks", tmp_path)
    with engine(model, tensor_parallel_size=2) as llm:
        results = generate(llm, prompt_tree(), 4)
        ranks = llm.collective_rpc("notes")
    assert [(rank[0]["num_q_heads"], rank[0]["num_kv_heads"]) for rank in ranks] == [(2, 1)] * 2
    assert_as_in_transformers(model, results)


def test_the_recording_is_what_the_engine_asks_for(tmp_path):
    """To record it anew: KVGROVE_RECORD=1 make test-vllm."""
    model = save_model("soft-cap", tmp_path)
    with engine(model, num_gpu_blocks_override=20) as llm:
        results = generate(llm, prompt_tree(), 14)
        found = [{field: note[field] for field in recording.FIELDS} for note in notes(llm)]
    assert preemptions(results) > 0
    assert_as_in_transformers(model, results)
    if os.environ.get("KVGROVE_RECORD"):
        recording.PATH.write_text("".join(json.dumps(note) + "\n" for note in found))
    assert found == recording.read()
