"""`kvgrove generate`."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from kvgrove.cli import runs
from kvgrove.cli.beams import check_all, search
from kvgrove.cli.option_groups import grouped
from kvgrove.cli.prompt_files.jobs import Job, JobReader
from kvgrove.cli.prompt_files.settings import beam_search_params, sampling_params
from kvgrove.cli.sampling_options import (
    BeamOptions,
    LogprobOptions,
    SamplingOptions,
    StructureOptions,
)
from kvgrove.cli.terminal import say
from kvgrove.engine.outputs import RequestOutput, Stats
from kvgrove.engine.params import SamplingParams

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM


@grouped
def generate(
    engine: runs.ModelOptions,
    files: runs.FileOptions,
    sampling: SamplingOptions,
    structure: StructureOptions,
    beams: BeamOptions,
    reported: LogprobOptions,
    prompts: Annotated[list[str] | None, typer.Argument(help="One or more prompts.")] = None,
) -> None:
    """Draw samples from a transformers model. Text is put in its chat template, if it has one."""
    given = sampling.settings() | asdict(beams) | asdict(reported)
    given["structured_outputs"] = structure.params()
    given = {name: value for name, value in given.items() if value is not None}
    params = sampling_params(given, SamplingParams())
    if beams.beam_width:  # so that a clash among the options is not blamed on a row
        beam_search_params({}, given, params)

    rows = files.rows([{"prompt": text} for text in prompts or ()])
    own_keys = files.own_keys or ()
    reader = JobReader(params, sampling.seed, files.raw, files.prompt_field, own_keys, given)
    jobs = [reader.read(index, row) for index, row in enumerate(rows)]
    if beams.length_penalty != 1 and not any(job.beams for job in jobs):
        raise ValueError("--length-penalty needs --beam-width")
    runs.check_run(jobs, engine.model, files, constraint=structure.files())
    load = partial(engine.load, logprobs_mode=reported.logprobs_mode.value)
    runs.run(jobs, load, files, _work, _show)


def _work(llm: "LLM", jobs: list[Job], report: runs.Report) -> str:
    searched, sampled = [job for job in jobs if job.beams], [job for job in jobs if not job.beams]
    if sampled:
        check_all(llm, searched)
        prompts, params = runs.engine_prompts(llm, sampled), [job.params for job in sampled]
        with runs.naming_rows(sampled):
            llm.generate(prompts, params, on_result=lambda each: report(sampled[each.index], each))
    if searched:
        search(llm, searched, report)
    return _summary(llm.stats)


def _show(job: Job, result: RequestOutput, has_text: bool) -> None:
    runs.say_prompt(job, result.prompt_token_ids)
    for each in result.outputs:
        text = each.text if has_text else str(each.token_ids)
        runs.say_indented(f"  {each.index}: ", text + " [...]" * (each.finish_reason == "length"))
    say("")


def _summary(stats: Stats) -> str:
    return (
        f"{stats.generated_tokens:,} tokens in {stats.seconds:.1f} s: "
        f"{stats.tokens_per_second:,.1f} tokens a second. Cache hit rate: {stats.hit_rate:.0%}. "
        f"KV reads saved: {stats.reads_saved:.0%}."
    )
