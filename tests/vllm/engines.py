"""Starts engines, and checks what they generate against transformers."""

from contextlib import contextmanager

import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.transformers_utils.config import get_config

ON_A_CPU = {
    "worker_cls": "tests.vllm.worker.Worker",
    "dtype": "float32",
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},  # no compiler, no C++ ops
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 2**26,
    "block_size": 16,
    "max_model_len": 128,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
}


def skip_inspection(model):
    """vLLM would inspect each architecture in a new process, which takes longer than any test."""
    (name,) = get_config(model, trust_remote_code=False).architectures
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@contextmanager
def engine(model, **options):
    skip_inspection(model)
    options = {"attention_backend": "KVGROVE", "disable_log_stats": False, **ON_A_CPU, **options}
    try:
        llm = LLM(str(model), **{"skip_tokenizer_init": True, **options})
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def self_drafting(model, backend="KVGROVE"):
    """The model drafts for itself, so every draft is right if the drafter's attention is."""
    named = {"attention_backend": backend}
    draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 3, **named}
    return engine(model, speculative_config=draft, **named)


def generate(llm, prompts, max_tokens, **sampling):
    """Greedy unless `sampling` says otherwise."""
    sampling = {"temperature": 0, "logprobs": 0, "ignore_eos": True, **sampling}
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.generate(prompts, SamplingParams(max_tokens=max_tokens, **sampling))
    assert {len(out.token_ids) for result in results for out in result.outputs} == {max_tokens}
    return results


def notes(llm):
    return llm.collective_rpc("notes")[0]


def drafts_made_and_accepted(llm):
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return [counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]


def preemptions(results):
    return sum(result.metrics.num_preemptions for result in results)


@torch.no_grad()
def assert_as_in_transformers(model, results, greedy=True, cache=lambda: None):
    """Each token's log-probability, given those before it. If `greedy`, none is likelier."""
    reference = AutoModelForCausalLM.from_pretrained(
        model, dtype="float32", attn_implementation="eager"
    )
    for result in results:
        prompt = result.prompt_token_ids
        for output in result.outputs:
            tokens = list(output.token_ids)
            logits = reference(torch.tensor([prompt + tokens]), past_key_values=cache()).logits
            expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            assert not greedy or tokens == expected.argmax(-1).tolist()
            found = [top[token].logprob for top, token in zip(output.logprobs, tokens, strict=True)]
            expected = expected[range(len(tokens)), tokens]
            torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)
