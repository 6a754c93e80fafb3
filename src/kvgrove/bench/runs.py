"""Whole runs of random prompts on an offline engine. vLLM's `LLM` and ours take the same calls."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

Greedy = list[list[tuple[int, float]]]  # for each prompt, its next tokens and their logprobs

_FIRST_ID, _LAST_ID = 10, 30_000  # of the prompts' tokens: special ones lie outside
_WARM_UP_TOKENS = 4


@dataclass(frozen=True)
class Workload:
    """Each prompt is the shared tokens and then its own, and has several samples or beams."""

    shared_tokens: int
    prompts: int
    own_tokens: int
    samples: int
    new_tokens: int
    beams: bool = False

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
    "beams": Workload(0, 8, 2048, 32, 64, beams=True),
}
_CHECK = Workload(80, 4, 21, 1, 8)


class Setup(NamedTuple):
    model: str
    options: Mapping[str, Any]  # of `vllm.LLM`
    workloads: Mapping[str, Workload]
    repeats: int
    seed: int
    say: Callable[[str], None]  # is told each figure at once, since a later run may fail


class Timing(NamedTuple):
    name: str
    seconds: dict[str, float]  # for the workloads that the model's context holds
    greedy: Greedy


class Driver:
    """Gives every engine the same prompts. `params` is the module with its `SamplingParams`."""

    def __init__(self, llm: Any, params: Any, setup: Setup, vocab_size: int, context: int) -> None:
        self._llm, self._params, self._setup = llm, params, setup
        self._ids = (_FIRST_ID, min(vocab_size, _LAST_ID))
        self.workloads = {
            name: each for name, each in setup.workloads.items() if each.row_tokens <= context
        }
        if not self.workloads or _CHECK.row_tokens > context:
            raise ValueError(f"the model's context of {context:,} tokens is too short for that")

    def probe(self, **sampling: Any) -> list[Any]:
        """A few greedy samples with their log-probabilities, to check the engine by."""
        return self._run(_CHECK, 0, temperature=0, logprobs=0, **sampling)[1]

    def time(self, engine: str, name: str, **sampling: Any) -> float:
        workload = self.workloads[name]
        short = replace(workload, new_tokens=min(workload.new_tokens, _WARM_UP_TOKENS))
        self._run(short, 0, **sampling)
        took = min(self._run(workload, 1 + n, **sampling)[0] for n in range(self._setup.repeats))
        self._setup.say(f"{name}, {engine}: {took:.2f} s")
        return took

    def _run(self, workload: Workload, number: int, **sampling: Any) -> tuple[float, list[Any]]:
        """The seconds and the results, from an empty cache."""
        rng = np.random.default_rng([self._setup.seed, number])
        shared = rng.integers(*self._ids, workload.shared_tokens).tolist()
        own = rng.integers(*self._ids, (workload.prompts, workload.own_tokens)).tolist()
        prompts = [{"prompt_token_ids": shared + each} for each in own]
        sampling |= {"max_tokens": workload.new_tokens, "ignore_eos": True}
        self._llm.reset_prefix_cache()
        start = time.perf_counter()
        if workload.beams:
            params = self._params.BeamSearchParams(beam_width=workload.samples, **sampling)
            results = self._llm.beam_search(prompts, params, use_tqdm=False)
            given = workload.shared_tokens + workload.own_tokens
            lengths = [len(beam.tokens) - given for each in results for beam in each.sequences]
        else:
            params = self._params.SamplingParams(n=workload.samples, detokenize=False, **sampling)
            results = self._llm.generate(prompts, params, use_tqdm=False)
            lengths = [len(output.token_ids) for each in results for output in each.outputs]
        took = time.perf_counter() - start
        if sum(lengths) != (due := workload.prompts * workload.samples * workload.new_tokens):
            raise ValueError(f"{sum(lengths):,} tokens were drawn, not {due:,}: nothing was timed")
        return took, results


def sampled_logprobs(output: Any) -> list[tuple[int, float]]:
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return [(token, top[token].logprob) for token, top in steps]


def mean_difference(first: Greedy, second: Greedy) -> float:
    """Up to where two rows part ways: a near tie may go either way, and the rest then differs."""
    differences = []
    for row, other in zip(first, second, strict=True):
        for (token, logprob), (other_token, other_logprob) in zip(row, other, strict=True):
            differences.append(abs(logprob - other_logprob))
            if token != other_token:
                break
    return float(np.mean(differences))
