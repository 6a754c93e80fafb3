"""Times a whole GRPO step on random weights, in kvgrove's trainer and in TRL's own."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, Literal

import torch
import transformers

from kvgrove.bench.generate import Workload, refuse_if_wrong
from kvgrove.bench.processes import LOCAL_ONLY, in_new_process
from kvgrove.runtime.extras import require

Contender = Literal["kvgrove", "vllm", "transformers"]  # the last two draw for TRL's own trainer


@dataclass(frozen=True)
class StepTiming:
    seconds: float
    rollout_seconds: float  # of those: tokenizing, syncing weights, drawing and decoding
    tokens_saved: float | None  # the share of the trainer's tokens that were not computed


def usual_peer(device: torch.device) -> Contender:
    return "vllm" if device.type == "cuda" and find_spec("vllm") else "transformers"


def time_step(
    name: Contender,
    model: Any,
    workload: Workload,
    repeats: int,
    seed: int,
    config: Mapping[str, Any] | None = None,
) -> StepTiming:
    """The fastest of `repeats` steps, each on new prompts, after one that warms up.

    A micro-batch is as large as a prompt's samples, and the rest is TRL's defaults, unless `config`
    has other arguments for `GRPOConfig`. A copy of `model` is trained in a process of its own,
    since vLLM and accelerate do not leave a process as they found it.
    """
    for package in ("trl", "vllm") if name == "vllm" else ("trl",):
        require(package, f"timing a GRPO step with {name}")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with _environment(model.device):
            return in_new_process(_train, name, folder, workload, repeats, seed, config or {})


@contextmanager
def _environment(device: torch.device) -> Iterator[None]:
    """For a new process. TRL takes the first device that it sees, and refuses to see more."""
    before, visible = dict(os.environ), ""
    if device.type == "cuda":
        listed = before.get("CUDA_VISIBLE_DEVICES")
        visible = listed.split(",")[device.index] if listed else str(device.index)
    os.environ.update(LOCAL_ONLY, CUDA_VISIBLE_DEVICES=visible)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _train(
    name: Contender,
    folder: str,
    workload: Workload,
    repeats: int,
    seed: int,
    config: Mapping[str, Any],
) -> StepTiming:
    import trl
    from datasets import Dataset

    from kvgrove.integrations.trl import GRPOTrainer

    transformers.logging.disable_progress_bar()
    saved, steps = transformers.AutoConfig.from_pretrained(folder), 1 + repeats
    prompts = replace(workload, prompts=workload.prompts * steps).draw_prompts(
        saved.vocab_size, seed
    )
    tokenizer = _number_tokenizer(saved.vocab_size)
    tokenizer.save_pretrained(folder)  # for vLLM
    settings = _settings(name, workload, saved.dtype) | {"max_steps": steps, "seed": seed}
    args = trl.GRPOConfig(folder, **{**settings, **config})
    with _process_group(name, folder):
        trainer: Any = (GRPOTrainer if name == "kvgrove" else trl.GRPOTrainer)(
            folder,
            _reward,
            args,
            Dataset.from_dict({"prompt": [" ".join(map(str, tokens)) for tokens in prompts]}),
            processing_class=tokenizer,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock := _Clock(trainer))
        trainer.train()
        if name == "vllm":
            trainer.vllm_generation.llm.llm_engine.engine_core.shutdown()

    logs = trainer.state.log_history[:steps]
    for log in logs:
        if (shortest := log["completions/min_length"]) != workload.new_tokens:
            raise ValueError(f"{name} ended a sample at {shortest:.0f} tokens, so it was not timed")
        gap = log.get("sampling/sampling_logp_difference/mean", 0.0)  # transformers reports none
        refuse_if_wrong(name, gap, saved.dtype)
    best = min(range(1, steps), key=clock.steps.__getitem__)
    saving = logs[best].get("sharing/tokens_saved")
    return StepTiming(clock.steps[best], clock.rollouts[best], saving)


def _settings(name: Contender, workload: Workload, dtype: torch.dtype) -> dict[str, Any]:
    to_the_end: dict[str, Any] = {"ignore_eos": True, "stop_token_ids": []}
    if name == "transformers":
        to_the_end = {"min_new_tokens": workload.new_tokens}
    return {
        "num_generations": workload.samples,
        "per_device_train_batch_size": workload.samples,
        "gradient_accumulation_steps": workload.prompts,
        "max_completion_length": workload.new_tokens,
        "generation_kwargs": to_the_end,
        "use_vllm": name == "vllm",
        "vllm_max_model_length": workload.prompt_tokens + workload.new_tokens,
        "model_init_kwargs": {"dtype": dtype},
        "bf16": dtype == torch.bfloat16,
        "use_cpu": not torch.cuda.is_available(),
        **{"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True},
    }


@contextmanager
def _process_group(name: Contender, folder: str) -> Iterator[None]:
    """vLLM needs one. Left to make its own, it would listen on every interface."""
    if name == "vllm":
        backend = "nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, f"file://{folder}/store", None, 1, 0)
    try:
        yield
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _number_tokenizer(vocab_size: int) -> Any:
    """Each token is its id, written out."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    core = Tokenizer(models.WordLevel({str(token): token for token in range(vocab_size)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=str(vocab_size - 1)
    )


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(tokens) % 2) for tokens in completion_ids]


class _Clock(transformers.TrainerCallback):  # type: ignore[misc]
    """The seconds of each of a trainer's steps, and of its rollouts."""

    def __init__(self, trainer: Any) -> None:
        self.steps: list[float] = []
        self.rollouts: list[float] = []
        self._start = 0.0
        self._generate, trainer._generate = trainer._generate, self._timed

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.rollouts.append(0.0)
        self._start = _now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.steps.append(_now() - self._start)

    def _timed(self, prompts: list[str]) -> Any:
        start, outputs = _now(), self._generate(prompts)
        self.rollouts[-1] += _now() - start
        return outputs


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
