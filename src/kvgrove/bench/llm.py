"""Times whole runs of `LLM` on one model: plain, with each of some features, and beside vLLM."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers

from kvgrove.bench import processes
from kvgrove.bench.generate import logprob_error, refuse_if_wrong
from kvgrove.bench.runs import Driver, Setup, Timing, sampled_logprobs
from kvgrove.bench.vllm import time_backend
from kvgrove.engine import params
from kvgrove.engine.async_llm import AsyncLLM
from kvgrove.engine.llm import LLM
from kvgrove.engine.model import context_length
from kvgrove.engine.outputs import RequestOutput
from kvgrove.models.loading import auto_class, load, unwrap
from kvgrove.runtime.backend import resolve_device
from kvgrove.runtime.extras import require


def _strings(**limits: int) -> dict[str, Any]:
    """A list of them that is too long for any sample to finish."""
    schema = {"type": "array", "minItems": 10_000, "items": {"type": "string", **limits}}
    return {"structured_outputs": params.StructuredOutputsParams(json=schema)}


FEATURES: dict[str, dict[str, Any]] = {  # as arguments of `SamplingParams`
    "async": {},
    "penalty": {"repetition_penalty": 1.1},
    "json": _strings(),
    "json-max-length": _strings(maxLength=40),
}


def compare(
    setup: Setup, features: Sequence[str], with_vllm: bool, at_random: bool
) -> Iterator[Timing]:
    """Plain runs, then those with each feature, then vLLM's. All have the same weights."""
    with tempfile.TemporaryDirectory() as folder:
        copy = folder if at_random and with_vllm else None
        timings = processes.in_new_process(_time_ours, setup, features, at_random, copy)
        yield from timings
        if with_vllm:
            setup = setup._replace(model=copy or setup.model)
            theirs = processes.in_new_process(time_backend, setup, "auto", timings[0].greedy)
            yield theirs._replace(name="vllm")


def _random_model(setup: Setup) -> Any:
    config = transformers.AutoConfig.from_pretrained(setup.model, trust_remote_code=False)
    vars(config).pop("quantization_config", None)  # or vLLM would misread the copy
    dtype = config.dtype or config.get_text_config().dtype or torch.bfloat16
    torch.manual_seed(setup.seed)
    with resolve_device(None):
        model = auto_class(config, with_tower=False).from_config(config, dtype=dtype).eval()
    model.name_or_path = setup.model  # where its tokenizer is: a text config does not know
    return model


def _time_ours(
    setup: Setup, features: Sequence[str], at_random: bool, copy: str | None
) -> list[Timing]:
    source = _random_model(setup) if at_random else setup.model
    model, tokenizer, _ = load(source, "auto", None, None)
    if any("structured_outputs" in FEATURES[name] for name in features):
        require("llguidance", "JSON")
        if tokenizer is None:
            raise ValueError(f"JSON needs a tokenizer, and {setup.model} has none")
    if copy:
        for each in filter(None, (model, tokenizer)):
            each.save_pretrained(copy)
    config, timings = unwrap(model).config.get_text_config(), []
    for name in ("kvgrove", *features):
        llm = (_Blocking if name == "async" else LLM)(model, tokenizer=tokenizer)
        driver = Driver(llm, params, setup, config.vocab_size, context_length(config, None))
        sampling = FEATURES.get(name, {})
        results = driver.probe(**sampling)
        refuse_if_wrong(name, max(logprob_error(model, each) for each in results), model.dtype)
        seconds = {
            work: driver.time(name, work, **sampling)
            for work, each in driver.workloads.items()
            if name == "kvgrove" or not each.beams
        }
        timings.append(Timing(name, seconds, [sampled_logprobs(x.outputs[0]) for x in results]))
        llm.sleep()  # so that the next has its memory
    return timings


class _Blocking:
    """`AsyncLLM` behind `LLM`'s calls, with a task for each prompt that reads all of its stream."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._engine = AsyncLLM(model, tokenizer=tokenizer)

    def generate(self, prompts: list[Any], sampling: Any, use_tqdm: bool) -> list[RequestOutput]:
        async def last(prompt: Any) -> RequestOutput:
            async for result in self._engine.generate(prompt, sampling):
                latest = result
            return latest

        async def gather() -> list[RequestOutput]:
            return await asyncio.gather(*map(last, prompts))

        return asyncio.run(gather())

    def reset_prefix_cache(self) -> None:
        asyncio.run(self._engine.reset_prefix_cache())

    def sleep(self) -> None:
        asyncio.run(self._engine.sleep())
