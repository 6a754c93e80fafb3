"""Times whole runs of vLLM on one model, with kvgrove's attention and with another backend's."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kvgrove.bench import processes
from kvgrove.bench.generate import refuse_if_wrong
from kvgrove.bench.runs import Driver, Greedy, Setup, Timing, mean_difference, sampled_logprobs


def compare(setup: Setup, baseline: str) -> tuple[Timing, Timing]:
    """kvgrove's timing, then the baseline's. It goes first, so that a refusal costs no time."""
    ours = processes.in_new_process(time_backend, setup, None, None)
    return ours, processes.in_new_process(time_backend, setup, baseline, ours.greedy)


@contextmanager
def started(model: str, backend: str | None, options: Mapping[str, Any]) -> Iterator[Any]:
    """An engine that talks only to this machine. No `backend` means kvgrove's for this model."""
    os.environ |= processes.LOCAL_ONLY
    import vllm

    # The prompts are token ids. A model's processor of images would need the tokenizer.
    options = {"skip_tokenizer_init": True, "language_model_only": True, **options}
    try:
        if backend is None:
            mla = vllm.EngineArgs(model, **options).create_model_config().use_mla
            backend = "KVGROVE_MLA" if mla else "KVGROVE"
        llm = vllm.LLM(model, **{"attention_backend": backend, **options})
    except Exception as error:  # of any kind, and not all of them can be pickled
        raise ValueError(f"vLLM did not start with {backend or 'kvgrove'}: {error}") from None
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def time_backend(setup: Setup, backend: str | None, expected: Greedy | None) -> Timing:
    options: dict[str, Any] = {"max_model_len": -1}
    if widths := [each.samples for each in setup.workloads.values() if each.beams]:
        options |= {"skip_tokenizer_init": False, "max_logprobs": 2 * max(widths)}
    with started(setup.model, backend, options | {**setup.options}) as llm:
        from vllm import sampling_params

        config = llm.llm_engine.vllm_config
        model = config.model_config
        driver = Driver(llm, sampling_params, setup, model.get_vocab_size(), model.max_model_len)
        greedy = [sampled_logprobs(result.outputs[0]) for result in driver.probe()]
        if expected is not None:
            refuse_if_wrong(f"kvgrove or {backend}", mean_difference(greedy, expected), model.dtype)
        name = backend or config.attention_config.backend.name
        seconds = {work: driver.time(f"vLLM with {name}", work) for work in driver.workloads}
        return Timing(name, seconds, greedy)
