"""vLLM's real engine on a GPU, with its defaults: graphs, compiling and async scheduling.

vLLM must be installed, and kvgrove with its entry point. Each engine takes minutes to start, so
run the cases side by side. `-rP` shows each one's figures, in a line that begins with "figures:".
"""

import re
import time
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
import torch

from kvgrove.bench.processes import in_new_process
from kvgrove.bench.runs import sampled_logprobs
from kvgrove.bench.vllm import started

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
    "gpu_memory_utilization": 0.02,  # only what must be free at the start
}
FP8 = {"kv_cache_dtype": "fp8"}
# As by default: vLLM captures graphs once to measure their memory, before it sizes its cache.
# It counts what other engines take meanwhile as its own, so only one engine here does this.
MEASURED = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.5}
LOG_SECONDS = 0.5


class Case(NamedTuple):
    feature: str  # of `tests/vllm/models.py`
    config: dict
    options: dict | None = None
    drafts: bool = False
    invariant: bool = False
    watch_syncs: bool = False


class Run(NamedTuple):
    samples: list  # each as its prompt, and its tokens with logprobs
    alone: list | None = None  # the second prompt's, from an empty cache
    accepted: float | None = None  # the share of the greedy drafts


CASES = {
    "dense": Case("plain", GQA, watch_syncs=True),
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
    """In a process of its own."""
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

        run = Run(samples(prompts, params))
        if case.invariant:
            llm.reset_prefix_cache()
            run = run._replace(alone=samples(prompts[1:2], params[1:2]))
        if case.drafts:
            before = drafts()
            llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True))
            made, accepted = drafts() - before
            run = run._replace(accepted=accepted / made)
        time.sleep(2 * LOG_SECONDS)
    return run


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


def peer_and_its_error(model, case, samples, log):
    """Where the default backend does not start, the peer is transformers in the same precision."""
    from tests.vllm.models import Fp8Cache

    # Neither drafts nor the cache's size change the error, and each would cost minutes.
    plain = case._replace(drafts=False, options=None if case.options == MEASURED else case.options)
    try:
        run = in_new_process(generate, model, "auto", plain)
    except ValueError as error:
        if "did not start" not in str(error) or "Free memory on device" in log():
            raise
        cache = [Fp8Cache] * (case.options == FP8)
        rounded = logprobs_in_transformers(model, samples, torch.bfloat16, *cache)
        return "transformers", mean_error(model, samples, rounded)
    if case.invariant:  # if not, the fault lies outside attention
        print(f"figures: the default backend is invariant: {run.alone == run.samples[5:10]}")
    return "the default backend", mean_error(model, run.samples)


@pytest.mark.parametrize("name", CASES)
def test_the_error_is_near_that_of_the_default_backend(name, tmp_path, monkeypatch, capfd):
    from tests.vllm.models import save_model

    case = CASES[name]
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", str(LOG_SECONDS))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(case.invariant)))
    if case.watch_syncs:
        monkeypatch.setenv("VLLM_GPU_SYNC_CHECK", "warn")
    model = save_model(case.feature, tmp_path / "model", torch.bfloat16, **SIZES | case.config)
    backend = "KVGROVE_MLA" if "mla" in case.feature else "KVGROVE"

    run = in_new_process(generate, model, backend, case)

    def read_log():
        print(text := "".join(capfd.readouterr()))
        return text

    log = read_log()
    saved = max(map(float, re.findall(r"saved by shared prefixes: ([\d.]+)%", log)), default=0)
    error = mean_error(model, run.samples)
    print(f"figures: {name}: error {error:.4f}, {saved}% saved, drafts accepted: {run.accepted}")
    peer, peers_error = peer_and_its_error(model, case, run.samples, read_log)
    print(f"figures: {name}: {error / peers_error:.2f}x the {peers_error:.4f} of {peer}")

    assert error <= 1.25 * peers_error
    assert not case.invariant or run.alone == run.samples[5:10]
    assert not case.drafts or run.accepted > 0.7  # it drafts for itself: only near ties part them
    assert saved > 0
    assert not re.findall(r"kvgrove/\S+\.py:\d+: \w*Warning: .*sync.*", log)
