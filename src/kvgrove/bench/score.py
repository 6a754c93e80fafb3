"""Times the scoring of answers under shared contexts, on a Llama with random weights."""

import gc
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kvgrove.bench.generate import refuse_if_wrong
from kvgrove.bench.vllm import started
from kvgrove.engine.llm import LLM
from kvgrove.engine.params import SamplingParams

Tokens = NDArray[np.int64]
Logprobs = NDArray[np.float64]  # [pairs, answer tokens]

_CHECKED_PAIRS = 8
_BATCH_TOKENS = 16_384  # in one forward pass of transformers
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Workload:
    """Each context is the shared tokens and then its own, and has several answers."""

    shared_tokens: int
    contexts: int
    own_tokens: int
    answers: int
    answer_tokens: int

    @property
    def pairs(self) -> int:
        return self.contexts * self.answers

    @property
    def pair_tokens(self) -> int:
        return self.shared_tokens + self.own_tokens + self.answer_tokens

    @property
    def distinct_tokens(self) -> int:
        own = self.contexts * self.own_tokens
        return self.shared_tokens + own + self.pairs * self.answer_tokens

    def __str__(self) -> str:
        shared = f"{self.shared_tokens:,} shared tokens, " if self.shared_tokens else ""
        return (
            f"{shared}{self.contexts} contexts of {self.own_tokens:,} tokens, "
            f"each with {self.answers} answers of {self.answer_tokens}"
        )


WORKLOADS = {"long": Workload(0, 4, 4096, 16, 16), "few-shot": Workload(1024, 256, 96, 4, 8)}
TOYS = {"long": Workload(0, 2, 256, 8, 8), "few-shot": Workload(128, 8, 24, 4, 4)}


class Case:
    """A workload's tokens, and what the model's own forward pass makes of a few of its pairs."""

    def __init__(self, model: Any, workload: Workload, seed: int) -> None:
        self.workload, self._dtype = workload, model.dtype
        rng, size, each = np.random.default_rng(seed), model.config.vocab_size, workload
        shared = np.tile(rng.integers(size, size=each.shared_tokens), (each.contexts, 1))
        own = rng.integers(size, size=(each.contexts, each.own_tokens))
        contexts = np.hstack([shared, own])
        answers = rng.integers(size, size=(each.contexts, each.answers, each.answer_tokens))
        self.contexts: list[list[int]] = contexts.tolist()
        self.answers: list[list[list[int]]] = answers.tolist()
        self.pairs: Tokens = np.hstack(  # [pairs, pair tokens]
            [contexts.repeat(each.answers, 0), answers.reshape(each.pairs, -1)]
        )
        unshared = np.array_split(rng.integers(size, size=each.distinct_tokens), each.contexts)
        self.unshared: list[list[int]] = [prompt.tolist() for prompt in unshared]
        self._checked = np.unique(np.linspace(0, each.pairs - 1, _CHECKED_PAIRS).astype(int))
        self._expected = _forward(model, self.pairs[self._checked], each.answer_tokens)

    def check(self, name: str, logprobs: Logprobs) -> None:
        error = np.abs(logprobs[self._checked] - self._expected).mean()
        refuse_if_wrong(name, float(error), self._dtype)


class Scorer(Protocol):
    def reset(self) -> object: ...

    def score(self, case: Case) -> Logprobs: ...


class Ours:
    def __init__(self, model: Any) -> None:
        self.llm = LLM(model)

    def reset(self) -> None:
        self.llm.reset_prefix_cache()

    def score(self, case: Case) -> Logprobs:
        results = self.llm.score(_as_prompts(case.contexts), case.answers, use_tqdm=False)
        return np.array([each.token_logprobs for result in results for each in result.outputs])

    def time_prefill(self, case: Case, repeats: int) -> float:
        """The floor: as many tokens as are distinct, with nothing shared and nothing scored."""

        def run() -> None:
            self.llm.generate(
                _as_prompts(case.unshared), SamplingParams(max_tokens=1), use_tqdm=False
            )

        run()
        return _fastest(run, self.reset, repeats)


class Vllm:
    """Whole pairs, scored from the context's last token on, so that the rest may be cached."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def reset(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise ValueError("vLLM did not empty its cache, so it was not timed")

    def score(self, case: Case) -> Logprobs:
        import vllm

        count = case.workload.answer_tokens
        params = vllm.SamplingParams(
            max_tokens=1,
            prompt_logprobs=0,
            prompt_logprob_start=case.workload.pair_tokens - count - 1,
            skip_reading_prefix_cache=False,
            detokenize=False,
        )
        prompts = _as_prompts(
            context + answer
            for context, answers in zip(case.contexts, case.answers, strict=True)
            for answer in answers
        )
        rows = []
        for result in self._llm.generate(prompts, params, use_tqdm=False):
            listed, tokens = result.prompt_logprobs, result.prompt_token_ids
            rows.append([listed[place][tokens[place]].logprob for place in range(-count, 0)])
        return np.array(rows)


@contextmanager
def start_vllm(
    model: Any, workloads: Sequence[Workload], options: Mapping[str, Any]
) -> Iterator[Vllm]:
    """On a copy of the model's weights, with a cache of twice the room that sharing needs."""
    config = model.config
    channels = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    tokens = max(each.distinct_tokens + each.pairs * _BLOCK_SIZE for each in workloads)
    settings = {
        "dtype": model.dtype,
        "max_model_len": max(each.pair_tokens for each in workloads) + 1,
        "kv_cache_memory_bytes": 2 * tokens * channels * model.dtype.itemsize,
        "gpu_memory_utilization": 0.2,  # only what must be free at the start
    }
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        with started(folder, "auto", {**settings, **options}) as llm:
            yield Vllm(llm)


def time_scorer(name: str, scorer: Scorer, case: Case, repeats: int) -> float:
    """The run that warms it up is checked. Every run starts with an empty cache."""
    scorer.reset()
    case.check(name, scorer.score(case))
    return _fastest(lambda: scorer.score(case), scorer.reset, repeats)


def time_transformers(model: Any, case: Case) -> float:
    """Every pair whole, and once only: it is the reference, and the slowest by far."""
    count = case.workload.answer_tokens
    _forward(model, case.pairs[: _batch_size(case.pairs)], count)
    return _fastest(lambda: _forward(model, case.pairs, count), lambda: None, 1)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _fastest(run: Callable[[], object], reset: Callable[[], object], repeats: int) -> float:
    """`run` must end by reading its results, so that the device has finished."""
    best = math.inf
    for _ in range(repeats):
        reset()
        start = time.perf_counter()
        run()
        best = min(best, time.perf_counter() - start)
    return best


def _as_prompts(texts: Iterable[list[int]]) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": tokens} for tokens in texts]


def _batch_size(pairs: Tokens) -> int:
    return max(_BATCH_TOKENS // int(pairs.shape[1]), 1)


@torch.no_grad()
def _forward(model: Any, pairs: Tokens, count: int) -> Logprobs:
    """Of the last `count` tokens of each pair."""
    parts = []
    for batch in torch.from_numpy(pairs).to(model.device).split(_batch_size(pairs)):
        logits = model(batch[:, :-1], use_cache=False, logits_to_keep=count).logits
        parts.append(logits.float().log_softmax(2).gather(2, batch[:, -count:, None])[..., 0])
    return torch.cat(parts).cpu().double().numpy()
