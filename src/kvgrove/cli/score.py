"""`kvgrove score`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.cli import runs
from kvgrove.cli.option_groups import grouped
from kvgrove.cli.prompt_files.continuations import ScoreReader, for_engine
from kvgrove.cli.prompt_files.jobs import Job, JobReader
from kvgrove.cli.terminal import say
from kvgrove.engine.outputs import ScoreOutput
from kvgrove.engine.params import SamplingParams
from kvgrove.runtime.scalars import check_float

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM


@grouped
def score(
    engine: runs.ModelOptions,
    files: runs.FileOptions,
    texts: Annotated[
        list[str] | None, typer.Argument(help="A prompt, then one or more continuations.")
    ] = None,
    continuation_fields: Annotated[
        list[str] | None,
        typer.Option(
            "--continuation-field", help="A key or column that holds continuations. Repeatable."
        ),
    ] = None,
    temperature: Annotated[float, typer.Option(help="Divides the logits.")] = 1.0,
) -> None:
    """Give the log-probabilities of continuations. Each distinct token is computed once."""
    if check_float("--temperature", temperature) <= 0:
        raise ValueError(f"--temperature must be above 0, got {temperature}")
    if continuation_fields and files.source is None:
        raise ValueError("--continuation-field needs --input")
    if texts and len(texts) == 1 and files.source is None:
        raise ValueError("give one or more continuations after the prompt")

    rows = files.rows([{"prompt": texts[0], "continuations": texts[1:]}] if texts else [])
    prompts = JobReader(SamplingParams(), None, files.raw, files.prompt_field, files.own_keys or ())
    reader = ScoreReader(prompts, continuation_fields or ())
    jobs = [reader.read(index, row) for index, row in enumerate(rows)]
    runs.check_run(jobs, engine.model, files)
    if reader.unused:
        names = ", ".join(sorted(reader.unused))
        say(f"The input's settings for sampling change no score: {names}.", stderr=True)

    def work(llm: "LLM", left: list[Job], report: runs.Report) -> str:
        return _summary(_score(llm, left, temperature, report), llm.stats.seconds)

    runs.run(jobs, engine.load, files, work, _show)


def _score(
    llm: "LLM", jobs: list[Job], temperature: float, report: runs.Report
) -> list[ScoreOutput]:
    prompts = runs.engine_prompts(llm, jobs)
    continuations = for_engine(jobs, prompts, llm.get_tokenizer(), llm._engine.model.max_len)
    with runs.naming_rows(jobs):
        return llm.score(
            prompts,
            continuations,
            temperature,
            on_result=lambda result: report(jobs[result.index], result),
        )


def _show(job: Job, result: ScoreOutput, has_text: bool) -> None:
    runs.say_prompt(job, result.prompt_token_ids)
    for given, each in zip(job.continuations, result.outputs, strict=True):
        figures = f"{each.cumulative_logprob:9.3f} over {len(each.token_ids):,} tokens"
        label = f"  {each.index}: {figures}{', greedy' * each.is_greedy}: "
        runs.say_indented(label, _as_text(given))
    say("")


def _as_text(given: Any) -> str:
    match given:
        case {"text": str(text)} | [*_, {"content": str(text)}] if text:
            return text
    return str(given)


def _summary(results: list[ScoreOutput], seconds: float) -> str:
    lengths = [len(each.token_ids) for result in results for each in result.outputs]
    return f"{len(lengths):,} continuations of {sum(lengths):,} tokens in all, in {seconds:.1f} s."
