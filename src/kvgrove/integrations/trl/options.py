"""TRL's options, as the engine's. One that cannot be honoured is refused by name."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from kvgrove.engine.intake import naming
from kvgrove.engine.params import SamplingParams, StructuredOutputsParams

# Of other generators, with the one value that asks nothing of them.
_FOR_OTHERS = {
    "cache_implementation": None,
    "vllm_mode": "colocate",
    "vllm_server_base_url": None,
    "vllm_tensor_parallel_size": 1,
}
_SET_BY_TRAINER = ("n", "logprobs", "prompt_logprobs", "detokenize")
_OWN = [each.name for each in fields(SamplingParams) if each.name not in _SET_BY_TRAINER]
# The rest of what `generation_kwargs` may hold is transformers' names.
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "stop_strings": "stop"}
_IMPLIED = {"do_sample": True, "num_beams": 1, "use_cache": True}
_TRANSLATED = (*_RENAMED, "eos_token_id", "suppress_tokens")


def check_shareable(args: Any, parallelism: Any) -> None:
    """Of any trainer's config, and accelerate's `ParallelismConfig` if there is one."""
    if args.neftune_noise_alpha is not None:
        raise ValueError(
            "shared prefixes cannot honour neftune_noise_alpha, whose noise is drawn and scaled "
            "for each row: leave it out, or use TRL's own trainer"
        )
    for name in ("cp_size", "sp_size"):
        if (size := getattr(parallelism, name, 1)) > 1:
            raise ValueError(
                f"shared prefixes need each row whole on one rank, got {name}={size} in "
                f"parallelism_config: set it to 1, or use TRL's own trainer"
            )


def engine_options(args: Any, model: Any) -> dict[str, Any]:
    """For `LLM`, from a `GRPOConfig` or an `RLOOConfig`."""
    for name, neutral in _FOR_OTHERS.items():
        if (value := getattr(args, name)) != neutral:
            remedy = "or set use_vllm=True" if name.startswith("vllm") else "which is transformers'"
            raise ValueError(
                f"kvgrove's rollouts cannot honour {name}={value!r}: leave it out, {remedy}"
            )
    is_cast = getattr(args, "cast_lm_head_to_fp32", False) and model.config.tie_word_embeddings
    if is_cast and any(weight.dtype != model.dtype for weight in model.parameters()):
        raise ValueError(
            "kvgrove's rollouts cannot honour cast_lm_head_to_fp32 where the head is tied to "
            "embeddings of half precision: leave it out, or set use_vllm=True"
        )
    rows = args.per_device_train_batch_size * args.steps_per_generation
    options = {
        "max_model_len": args.vllm_max_model_length,
        "max_num_seqs": max(rows, args.per_device_eval_batch_size),
    }
    # TRL's default leaves room for the update, which this engine sleeps through.
    if args.vllm_gpu_memory_utilization != type(args).vllm_gpu_memory_utilization:
        options["gpu_memory_utilization"] = args.vllm_gpu_memory_utilization
    return options


def sampling_params(args: Any, end_tokens: list[int], banned: Iterable[int]) -> SamplingParams:
    """A completion ends at TRL's `end_tokens` and not the engine's, and holds none of `banned`."""
    given = _without_implied(args.generation_kwargs or {})
    ends = given.pop("eos_token_id", end_tokens)
    ends = [] if given.pop("ignore_eos", False) else [ends] if isinstance(ends, int) else ends
    bans = dict.fromkeys([*banned, *given.pop("suppress_tokens", ())], -math.inf)
    settings = {
        "temperature": args.temperature,
        "top_p": args.top_p,
        "top_k": args.top_k or 0,
        "min_p": args.min_p or 0.0,
        "repetition_penalty": args.repetition_penalty,
        "max_tokens": args.max_completion_length,
        "seed": args.seed,
        "ignore_eos": True,
        "stop_token_ids": [*ends, *given.pop("stop_token_ids", ())],
        "logit_bias": {**given.pop("logit_bias", {}), **bans} or None,
    }
    settings |= {_RENAMED.get(name, name): value for name, value in given.items()}
    settings["detokenize"] = bool(settings.get("stop"))  # TRL decodes the tokens itself
    if (regex := args.vllm_structured_outputs_regex) is not None:
        settings["structured_outputs"] = {"regex": regex}
    with naming("the options for generation"):
        if isinstance(structure := settings.get("structured_outputs"), Mapping):
            settings["structured_outputs"] = StructuredOutputsParams(**structure)
        return SamplingParams(**settings)


def _without_implied(given: Mapping[str, Any]) -> dict[str, Any]:
    kept = {k: v for k, v in given.items() if v is not None and v != _IMPLIED.get(k)}
    kept.pop("pad_token_id", None)  # nothing is padded
    for name, value in kept.items():
        if name not in (*_OWN, *_TRANSLATED):
            raise ValueError(
                f"kvgrove's rollouts cannot honour {name}={value!r:.60} in generation_kwargs, "
                f"which may hold {', '.join([*_OWN, *_TRANSLATED])}"
            )
        if _RENAMED.get(name) in kept:
            raise ValueError(f"generation_kwargs must hold {name} or {_RENAMED[name]}, got both")
    return kept
