"""vLLM's real engine on a GPU, with its defaults: graphs, compiling and async scheduling.

vLLM must be installed, and kvgrove with its entry point. Each engine takes minutes to start.
"""

import os
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
import torch

from kvgrove.bench.vllm import in_new_process, sampled_logprobs, started

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

DEVICE = "cuda"
SIZES = {
    "vocab_size": 2048,
    "hidden_size": 640,
    "intermediate_size": 1024,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
}
GQA = {"num_attention_heads": 10, "head_dim": 128, "sliding_window": 200}
DEEPSEEK = {"qk_nope_head_dim": 128, "v_head_dim": 128, "q_lora_rank": 128}
ENGINE = {
    "dtype": "bfloat16",
    "max_model_len": 2048,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 2**30,
    "gpu_memory_utilization": 0.1,  # only what must be free at the start
}
FP8 = {"kv_cache_dtype": "fp8"}
# As by default: vLLM captures graphs once to measure their memory, before it sizes its cache.
MEASURED = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}


class Case(NamedTuple):
    feature: str  # of `tests/vllm/models.py`
    config: dict
    options: dict | None = None
    drafts: bool = False
    invariant: bool = False


CASES = {
    "dense": Case("plain", GQA, MEASURED),
    "windows-and-sinks": Case("sinks", GQA | {"head_dim": 64}),
    "fp8": Case("plain", GQA, FP8),
    "batch-invariant": Case("plain", GQA, invariant=True),
    "drafter": Case("plain", GQA, MEASURED, drafts=True),
    "mla": Case("glm-mla", DEEPSEEK),
    "mla-fp8": Case("glm-mla", DEEPSEEK, FP8),
    "mla-drafter": Case("glm-mla", DEEPSEEK, drafts=True),
    "gemma-4": Case("shared-kv", GQA | {"head_dim": 256, "vocab_size_per_layer_input": 2048}),
    "hybrid": Case(
        "hybrid",
        GQA | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
        {"enable_prefix_caching": True, "additional_config": {"gdn_prefill_backend": "triton"}},
    ),
}


def prompt_tree():
    """Chunked prefills, short ones that follow a cached prefix, and some that share nothing."""
    rng = np.random.default_rng(0)
    root, *tails = (rng.integers(10, 2048, n).tolist() for n in (900, 400, 50, 3))
    stems = [root + tails[0], root + tails[1], tails[2]]
    return [stem + rng.integers(10, 2048, n).tolist() for stem in stems for n in (1, 70, 300)]


def generate(model, backend, case):
    """In a process of its own. Returns each sample as its prompt, and its tokens with logprobs."""
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(case.invariant))
    from vllm import SamplingParams

    options = ENGINE | (case.options or {}) | {"disable_log_stats": False}
    if case.drafts:
        draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
        options["speculative_config"] = draft | {"attention_backend": backend}
    prompts = [{"prompt_token_ids": tokens} for tokens in prompt_tree()]
    params = [
        SamplingParams(n=5, max_tokens=24 + 12 * seed, ignore_eos=True, logprobs=0, seed=seed)
        for seed in range(len(prompts))
    ]
    with started(model, backend, options) as llm:

        def samples(prompts, params):
            results = llm.generate(prompts, params, use_tqdm=False)
            return [(r.prompt_token_ids, sampled_logprobs(o)) for r in results for o in r.outputs]

        def drafts():
            counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
            kinds = ("draft", "accepted")
            return np.array([counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in kinds])

        found = samples(prompts, params)
        if case.invariant and backend != "auto":
            llm.reset_prefix_cache()
            assert samples(prompts[1:2], params[1:2]) == found[5:10]
        if case.drafts and backend != "auto":  # it drafts for itself, so only near ties part them
            before = drafts()
            llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
            made, accepted = drafts() - before
            assert accepted > 0.7 * made
    return found


@torch.no_grad()
def logprobs_in_transformers(folder, samples, dtype, cache=lambda: None):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    model, parts = model.to(DEVICE), []
    for prompt, steps in samples:
        tokens = torch.tensor(prompt + [token for token, _ in steps], device=DEVICE)
        logits = model(tokens[None], past_key_values=cache()).logits[0, len(prompt) - 1 : -1]
        parts.append(logits.float().log_softmax(1).gather(1, tokens[len(prompt) :, None]))
    return torch.cat(parts).flatten().cpu()


def mean_error(folder, samples, found=None):
    if found is None:
        found = torch.tensor([logprob for _, steps in samples for _, logprob in steps])
    return (found - logprobs_in_transformers(folder, samples, torch.float32)).abs().mean().item()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_error_is_near_that_of_the_default_backend(case, tmp_path):
    """Where that does not start, the peer is transformers in the same precision."""
    from tests.vllm.models import Fp8Cache, save_model

    model = save_model(case.feature, tmp_path, torch.bfloat16, **SIZES | case.config)
    ours = in_new_process(
        generate, model, "KVGROVE_MLA" if "mla" in case.feature else "KVGROVE", case
    )
    try:
        allowed = 1.25 * mean_error(model, in_new_process(generate, model, "auto", case))
    except ValueError as error:
        if "did not start" not in str(error):
            raise
        cache = [Fp8Cache] * (case.options == FP8)
        rounded = logprobs_in_transformers(model, ours, torch.bfloat16, *cache)
        allowed = 1.25 * mean_error(model, ours, rounded)
    assert mean_error(model, ours) <= allowed
