"""Times whole runs of vLLM on one model, with kvgrove's attention and with another backend's."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing import get_context
from typing import Any, NamedTuple, TypeVar

import numpy as np

from kvgrove.bench.generate import refuse_if_wrong

T = TypeVar("T")
Greedy = list[list[tuple[int, float]]]  # for each prompt, its next tokens and their logprobs

_FIRST_ID, _LAST_ID = 10, 30_000  # of the prompts' tokens: special ones lie outside
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    """Each prompt is the shared tokens and then its own, and has several samples."""

    shared_tokens: int
    prompts: int
    own_tokens: int
    samples: int
    new_tokens: int

    @property
    def row_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens + self.new_tokens

    def __str__(self) -> str:
        shared = f"{self.shared_tokens:,} + " if self.shared_tokens else ""
        return f"{shared}{self.prompts} x {self.own_tokens:,}, {self.samples} x {self.new_tokens}"


WORKLOADS = {
    "rollouts": Workload(0, 16, 4096, 16, 256),
    "agents": Workload(4096, 4, 12_288, 32, 192),
    "math": Workload(0, 32, 200, 8, 512),
    "system-prompt": Workload(2048, 256, 128, 1, 128),
    "unshared": Workload(0, 96, 1024, 1, 192),
    "one-request": Workload(0, 1, 1024, 1, 256),
    "prefill": Workload(0, 12, 8192, 1, 1),
}
_CHECK = Workload(80, 4, 21, 1, 8)


class Job(NamedTuple):
    model: str
    options: Mapping[str, Any]  # of `vllm.LLM`
    workloads: Mapping[str, Workload]
    repeats: int
    seed: int


class Timing(NamedTuple):
    backend: str
    seconds: dict[str, float]  # for the workloads that the model's context holds
    greedy: Greedy


def compare(job: Job, baseline: str) -> tuple[Timing, Timing]:
    """kvgrove's timing, then the baseline's. It goes first, so that a refusal costs no time."""
    ours = in_new_process(_time_backend, job, None, None)
    return ours, in_new_process(_time_backend, job, baseline, ours.greedy)


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """Only the end of its process makes an engine give back all of the GPU."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


@contextmanager
def started(model: str, backend: str | None, options: Mapping[str, Any]) -> Iterator[Any]:
    """An engine that talks only to this machine. No `backend` means kvgrove's for this model."""
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    os.environ["VLLM_HOST_IP"] = "127.0.0.1"
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    import vllm

    options = {"skip_tokenizer_init": True, **options}
    try:
        if backend is None:
            mla = vllm.EngineArgs(model, **options).create_model_config().use_mla
            backend = "KVGROVE_MLA" if mla else "KVGROVE"
        llm = vllm.LLM(model, attention_backend=backend, **options)
    except Exception as error:  # of any kind, and not all of them can be pickled
        raise ValueError(f"vLLM did not start with {backend or 'kvgrove'}: {error}") from None
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def _time_backend(job: Job, backend: str | None, expected: Greedy | None) -> Timing:
    with started(job.model, backend, {"max_model_len": -1, **job.options}) as llm:
        config = llm.llm_engine.vllm_config
        context, rng = config.model_config.max_model_len, np.random.default_rng(job.seed)
        fitting = {name: each for name, each in job.workloads.items() if each.row_tokens <= context}
        if not fitting or _CHECK.row_tokens > context:
            raise ValueError(f"the model's context of {context:,} tokens is too short for that")

        _, results = _run(llm, _CHECK, rng, temperature=0, logprobs=0)
        greedy = [sampled_logprobs(result.outputs[0]) for result in results]
        if expected is not None:
            name = f"kvgrove or {backend}"
            refuse_if_wrong(name, _mean_difference(greedy, expected), config.model_config.dtype)

        seconds = {}
        for name, each in fitting.items():
            _run(llm, replace(each, new_tokens=min(each.new_tokens, _WARM_UP_TOKENS)), rng)
            seconds[name] = min(_run(llm, each, rng)[0] for _ in range(job.repeats))
        return Timing(backend or config.attention_config.backend.name, seconds, greedy)


def _run(
    llm: Any, workload: Workload, rng: np.random.Generator, **sampling: Any
) -> tuple[float, list[Any]]:
    """The seconds and the results of new random prompts, from an empty cache."""
    import vllm

    ids = (_FIRST_ID, min(llm.llm_engine.vllm_config.model_config.get_vocab_size(), _LAST_ID))
    shared = rng.integers(*ids, workload.shared_tokens).tolist()
    own = rng.integers(*ids, (workload.prompts, workload.own_tokens)).tolist()
    prompts = [{"prompt_token_ids": shared + each} for each in own]
    params = vllm.SamplingParams(
        n=workload.samples,
        max_tokens=workload.new_tokens,
        ignore_eos=True,
        detokenize=False,
        **sampling,
    )
    llm.reset_prefix_cache()
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    took = time.perf_counter() - start
    drawn = sum(len(output.token_ids) for result in results for output in result.outputs)
    if drawn != (due := workload.prompts * workload.samples * workload.new_tokens):
        raise ValueError(f"vLLM drew {drawn:,} tokens in place of {due:,}, so it was not timed")
    return took, results


def sampled_logprobs(output: Any) -> list[tuple[int, float]]:
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return [(token, top[token].logprob) for token, top in steps]


def _mean_difference(first: Greedy, second: Greedy) -> float:
    """Up to where two rows part ways: a near tie may go either way, and the rest then differs."""
    differences = []
    for row, other in zip(first, second, strict=True):
        for (token, logprob), (other_token, other_logprob) in zip(row, other, strict=True):
            differences.append(abs(logprob - other_logprob))
            if token != other_token:
                break
    return float(np.mean(differences))
