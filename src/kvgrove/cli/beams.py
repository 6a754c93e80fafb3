"""Beam search for `kvgrove generate`, with results in the form that samples have."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from kvgrove.cli import runs
from kvgrove.cli.prompt_files.jobs import Job
from kvgrove.engine.outputs import BeamSearchOutput, CompletionOutput, Logprob, RequestOutput
from kvgrove.engine.params import BeamSearchParams, SamplingParams
from kvgrove.engine.text import Detokenizer, Transcript

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM

# A call returns its results only at its end, so this is the most that an interruption loses.
_BEAMS_IN_A_CALL = 1024


def check_all(llm: "LLM", jobs: list[Job]) -> None:
    """The search takes several calls, each of which checks only its own prompts."""
    from kvgrove.engine.intake import Intake

    prompts, intake = runs.engine_prompts(llm, jobs), Intake(llm._engine)
    with runs.naming_rows(jobs):
        for index, (job, prompt) in enumerate(zip(jobs, prompts, strict=True)):
            intake.request(index, prompt, job.params)


def search(llm: "LLM", jobs: list[Job], report: runs.Report) -> None:
    detokenizer = Detokenizer(llm.get_tokenizer())
    for params, some in _calls(jobs):
        prompts = runs.engine_prompts(llm, some)
        with runs.naming_rows(some):
            results = llm.beam_search(prompts, params)
        for job, result in zip(some, results, strict=True):
            report(job, _as_samples(result, job.params, detokenizer))


def _calls(jobs: list[Job]) -> Iterator[tuple[BeamSearchParams, list[Job]]]:
    alike: dict[tuple[Any, ...], list[Job]] = defaultdict(list)
    for job in jobs:
        if job.beams:
            alike[astuple(job.beams)].append(job)
    for values, group in alike.items():
        params = BeamSearchParams(*values)
        size = max(_BEAMS_IN_A_CALL // params.beam_width, 1)
        for start in range(0, len(group), size):
            yield params, group[start : start + size]


def _as_samples(
    result: BeamSearchOutput, params: SamplingParams, detokenizer: Detokenizer
) -> RequestOutput:
    best, outputs = result.sequences[0], []
    prompt = best.tokens[: -len(best.logprobs)]
    transcript = Transcript(detokenizer, prompt, params)
    for index, beam in enumerate(result.sequences[: params.n]):
        tokens, reason, logprobs = beam.tokens[len(prompt) :], beam.finish_reason, None
        if params.logprobs is not None:
            pairs = zip(tokens, beam.logprobs, strict=True)
            logprobs = [_listed(token, among, params.logprobs) for token, among in pairs]
            transcript.respell(tokens, logprobs)
        text = transcript.text(tokens[:-1] if reason == "stop" else tokens)
        outputs.append(
            CompletionOutput(index, text, tokens, beam.cum_logprob, logprobs, reason, None)
        )
    return RequestOutput(result.index, None, prompt, outputs, 0)


def _listed(token: int, candidates: dict[int, Logprob], count: int) -> dict[int, Logprob]:
    likeliest = {each: entry for each, entry in candidates.items() if entry.rank <= count}
    return {token: candidates[token]} | likeliest
