"""Beam search for `kvgrove generate`, with results in the form that samples have."""

from typing import TYPE_CHECKING

from kvgrove.cli import runs
from kvgrove.cli.prompt_files.jobs import Job
from kvgrove.engine.outputs import BeamSearchOutput, CompletionOutput, Logprob, RequestOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.engine.text import Detokenizer, Transcript

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM


def check_all(llm: "LLM", jobs: list[Job]) -> None:
    """For rows whose search comes after other rows' sampling."""
    from kvgrove.engine.intake import Intake

    prompts, intake = runs.engine_prompts(llm, jobs), Intake(llm._engine)
    with runs.naming_rows(jobs):
        for index, (job, prompt) in enumerate(zip(jobs, prompts, strict=True)):
            intake.request(index, prompt, job.params)


def search(llm: "LLM", jobs: list[Job], report: runs.Report) -> None:
    detokenizer, params = Detokenizer(llm.get_tokenizer()), [job.beams for job in jobs if job.beams]

    def on_result(result: BeamSearchOutput) -> None:
        job = jobs[result.index]
        report(job, _as_samples(result, job.params, detokenizer))

    with runs.naming_rows(jobs):
        llm.beam_search(runs.engine_prompts(llm, jobs), params, on_result=on_result)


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
        text = transcript.text(tokens[:-1] if reason == "stop" else tokens)
        outputs.append(
            CompletionOutput(index, text, tokens, beam.cum_logprob, logprobs, reason, None)
        )
    return RequestOutput(result.index, None, prompt, outputs, 0)


def _listed(token: int, candidates: dict[int, Logprob], count: int) -> dict[int, Logprob]:
    likeliest = {each: entry for each, entry in candidates.items() if entry.rank <= count}
    return {token: candidates[token]} | likeliest
