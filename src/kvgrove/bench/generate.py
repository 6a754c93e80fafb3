"""Times the engine on rollouts from a model with random weights."""

import gc
import math
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from kvgrove.engine.config import EngineConfig
from kvgrove.engine.core import Engine
from kvgrove.engine.graphs import DecodeGraphs, Forward
from kvgrove.engine.jobs.generation import Generation
from kvgrove.engine.outputs import RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.planning import Planning
from kvgrove.engine.prompts import Prompt
from kvgrove.engine.requests import Request
from kvgrove.engine.scheduler import Work

_WARM_UP_TOKENS = 300
_PROFILED_STEPS = 16
# Of a token's log-probability, on average. In a deep model, the wrong keys cost about 1.5.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.4}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: int

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    def draw_prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        shape = (self.prompts, self.prompt_tokens)
        return list(np.random.default_rng(seed).integers(vocab_size, size=shape).tolist())

    def __str__(self) -> str:
        return (
            f"{self.prompts} prompts of {self.prompt_tokens:,} tokens, "
            f"{self.samples} samples each, {self.new_tokens} new tokens"
        )


@dataclass(frozen=True)
class Timing:
    seconds: float
    tokens_per_second: float
    decode_step_ms: float | None = None  # the mean of the steps in which every sample decodes
    reads_saved: float | None = None
    outside_graph: float | None = None  # the share of such a step: uploads, sampling and waiting


def refuse_if_wrong(name: str, mean_error: float, dtype: torch.dtype) -> None:
    if not mean_error <= (tolerance := _TOLERANCE[dtype]):
        raise ValueError(
            f"{name} is wrong, so it was not timed: its log-probabilities are off by "
            f"{mean_error:.2g} on average, and at most {tolerance} is allowed"
        )


class _TimedGraphs(DecodeGraphs):
    """Marks the start and end of each replay of the largest size on the GPU's own clock."""

    def __init__(self, max_rows: int) -> None:
        super().__init__(max_rows)
        self.marks: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def run(self, inputs: Tensor, forward: Forward, state_rows: slice = slice(0)) -> Tensor:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        logits = super().run(inputs, forward, state_rows)
        end.record()
        if inputs.shape[1] == self._max_rows:
            self.marks.append((start, end))
        return logits

    def share_outside(self) -> float | None:
        if len(self.marks) < 2:
            return None
        torch.cuda.synchronize()
        inside: float = sum(start.elapsed_time(end) for start, end in self.marks[:-1])
        whole: float = self.marks[0][0].elapsed_time(self.marks[-1][0])
        return 1 - inside / whole


class Contender:
    """The engine with one kind of decode attention, warmed up and checked."""

    def __init__(self, name: str, model: Any, workload: Workload, seed: int) -> None:
        gc.collect()  # the last contender's cache
        self._model, self._seed = model, seed
        length = workload.prompt_tokens + max(workload.new_tokens, workload.prompts + 2)
        make_planning: Any = partial(Planning, share=name != "unshared")
        if name == "flashinfer":
            from kvgrove.bench.peers.flashinfer_decode import FlashInferPlanning

            make_planning = partial(FlashInferPlanning, dtype=model.dtype)
        self._graphs = graphs = _TimedGraphs(workload.rows)
        self._engine = Engine(
            model,
            None,
            EngineConfig(max_num_seqs=workload.rows),
            make_planning=lambda *shape, max_len: make_planning(*shape, min(max_len, length)),
            make_graphs=lambda max_rows: graphs,
        )
        self._warm_up(name, workload)

    def time(self, workload: Workload) -> Timing:
        requests, before = self._requests(workload), replace(self._engine.stats)
        self._graphs.marks.clear()
        start = time.perf_counter()
        ends = [
            (time.perf_counter(), event.num_decoding == workload.rows)
            for event in self._engine.run(Generation(requests, None))
            if isinstance(event, Work)
        ]
        seconds, after = time.perf_counter() - start, self._engine.stats
        steps = [end - last for (last, was), (end, full) in pairwise(ends) if was and full]
        attended = after.attended_tokens - before.attended_tokens
        return Timing(
            seconds,
            (after.generated_tokens - before.generated_tokens) / seconds,
            1e3 * fmean(steps) if steps else None,
            1 - (after.loaded_tokens - before.loaded_tokens) / attended if attended else None,
            self._graphs.share_outside(),
        )

    def overhead_bytes(self) -> int:
        """The most GPU memory taken outside the weights and the cache, CUDA's own included."""
        free, total = torch.cuda.mem_get_info()
        peak = total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
        cache = self._engine.runner.cache
        tensors = (*self._model.parameters(), *cache.tensors, *cache.states)
        return peak - sum(int(tensor.nbytes) for tensor in tensors)

    def profile(self, workload: Workload) -> list[tuple[str, float, float]]:
        """The name, start and end of all that the device runs in some full decode steps."""
        on_gpu, kinds = self._model.device.type == "cuda", torch.profiler.ProfilerActivity
        events = self._engine.run(Generation(self._requests(workload), None))
        full = (e for e in events if isinstance(e, Work) and e.num_decoding == workload.rows)
        if next(full, None) is None:
            return []
        with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profiler:
            for _ in islice(full, _PROFILED_STEPS):
                pass
        events.close()
        wanted = self._model.device.type.upper()
        ran = [event for event in profiler.events() or () if event.device_type.name == wanted]
        ran.sort(key=lambda event: event.time_range.start)
        settled = ran[len(ran) // 4 :]  # starting the profiler drains the queue
        return [(event.name, event.time_range.start, event.time_range.end) for event in settled]

    def _requests(self, workload: Workload) -> list[Request]:
        self._engine.reset_prefix_cache()
        params = SamplingParams(n=workload.samples, max_tokens=workload.new_tokens, ignore_eos=True)
        prompts = workload.draw_prompts(self._model.config.vocab_size, self._seed)
        return self._as_requests(prompts, [params] * len(prompts))

    def _as_requests(self, prompts: list[list[int]], params: list[SamplingParams]) -> list[Request]:
        return [
            Request(index, Prompt(None, prompt), own, own.max_tokens or 1, frozenset(), self._seed)
            for index, (prompt, own) in enumerate(zip(prompts, params, strict=True))
        ]

    def _generate(
        self, prompts: list[list[int]], params: list[SamplingParams]
    ) -> list[RequestOutput]:
        events = self._engine.run(Generation(self._as_requests(prompts, params), None))
        return [event for event in events if isinstance(event, RequestOutput)]

    def _warm_up(self, name: str, workload: Workload) -> None:
        """The prompts end one by one, so that each size of graph is captured."""
        prompts = workload.draw_prompts(self._model.config.vocab_size, self._seed + 1)
        params = [
            SamplingParams(n=workload.samples, max_tokens=3 + index, ignore_eos=True, logprobs=0)
            for index in range(workload.prompts)
        ]
        short = [prompt[:_WARM_UP_TOKENS] for prompt in prompts]
        results = self._generate(short, params)
        error = max(logprob_error(self._model, result) for result in (results[0], results[-1]))
        refuse_if_wrong(name, error, self._model.dtype)
        # Long prompts may need other kernels, alone and beside rows that decode.
        self._generate(prompts[:3], params[:3])
        if self._model.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()


def busy_times(activity: list[tuple[str, float, float]]) -> dict[str, float]:
    """Each kernel's time after all that started before it has ended: some start early, and wait."""
    times: dict[str, float] = defaultdict(float)
    reached = -math.inf
    for name, start, end in sorted(activity, key=lambda span: span[1]):
        times[name] += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return times


def idle_share(activity: list[tuple[str, float, float]]) -> float:
    """The share of the time, from the first start to the last end, in which nothing runs."""
    _, starts, ends = zip(*activity, strict=True)
    whole: float = max(ends) - min(starts)
    return (whole - sum(busy_times(activity).values())) / whole


def time_generate_batch(model: Any, workload: Workload, seed: int) -> Timing:
    """transformers' continuous batching, with its defaults and room for unshared samples."""
    gc.collect()
    torch.cuda.empty_cache()

    def run(work: Workload) -> None:
        sampling = transformers.GenerationConfig(
            do_sample=True,
            top_k=0,
            num_return_sequences=work.samples,
            max_new_tokens=work.new_tokens,
            eos_token_id=-1,
        )
        pages = work.rows * ((work.prompt_tokens + work.new_tokens) // 256 + 2)
        batching = transformers.ContinuousBatchingConfig(
            num_blocks=pages, max_batch_tokens=min(8192, work.rows * work.prompt_tokens)
        )
        prompts = work.draw_prompts(model.config.vocab_size, seed)
        try:
            results = model.generate_batch(prompts, sampling, batching)
        except MemoryError as error:
            raise ValueError(f"generate_batch could not start: {error}") from None
        # Some releases draw every sample, and return only the first of each prompt.
        lengths = [len(result.generated_tokens) for result in results.values()]
        if len(lengths) < work.prompts or set(lengths) != {work.new_tokens}:
            raise ValueError(f"generate_batch did not finish: its samples have {lengths} tokens")

    run(Workload(1, min(workload.prompt_tokens, _WARM_UP_TOKENS), workload.samples, 2))
    start = time.perf_counter()
    run(workload)
    seconds = time.perf_counter() - start
    return Timing(seconds, workload.rows * workload.new_tokens / seconds)


@torch.no_grad()
def logprob_error(model: Any, result: RequestOutput) -> float:
    """Against the model's own forward pass, on up to four samples."""
    errors = []
    for output in result.outputs[-4:]:
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids], device=model.device)
        count = len(output.token_ids)
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=count).logits[0]
        expected = logits.float().log_softmax(1).gather(1, tokens[0, -count:, None]).flatten()
        scored = zip(output.logprobs or (), output.token_ids, expected.tolist(), strict=True)
        errors += [abs(each[token].logprob - right) for each, token, right in scored]
    return fmean(errors)
