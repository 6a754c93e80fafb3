"""`kvgrove generate`."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench.report import check_output, is_stdout
from kvgrove.cli import options
from kvgrove.cli.prompt_files.formats import Format, Row, read_rows
from kvgrove.cli.prompt_files.jobs import Job, JobReader
from kvgrove.cli.prompt_files.outputs import OutputFile
from kvgrove.cli.terminal import say
from kvgrove.engine.outputs import RequestOutput, Stats
from kvgrove.engine.params import SamplingParams

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM

_NO_MODEL = 3  # the exit status


def generate(
    model: Annotated[str, typer.Option(help="A name on the Hugging Face Hub, or a folder.")],
    prompts: Annotated[list[str] | None, typer.Argument(help="One or more prompts.")] = None,
    source: Annotated[
        Path | None,
        typer.Option(
            "--input",
            help="Prompts as text, JSON Lines, a JSON array, CSV, TSV, Parquet or one of OpenAI's "
            "batch files. - is standard input.",
        ),
    ] = None,
    input_format: Annotated[
        Format | None, typer.Option(help="Default: by the suffix, or else by the content.")
    ] = None,
    prompt_field: Annotated[
        str | None, typer.Option(help="The key or column that holds the prompt.")
    ] = None,
    own_keys: Annotated[
        list[str] | None,
        typer.Option(
            "--own-key", help="A key that is data, though named as a setting. Repeatable."
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write JSON Lines, as results finish. - is standard output.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the results in --output, and add the rest.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace --output.")] = False,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, with no chat template around it.")
    ] = False,
    n: Annotated[int, typer.Option("-n", "--n", help="Samples for each prompt.")] = 1,
    max_tokens: Annotated[int, typer.Option(help="New tokens in a sample, at most.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Keep this share of the probability.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(help="Stop at this text. Repeatable.")] = None,
    logprobs: Annotated[
        int | None, typer.Option(help="Write log-probabilities, with this many alternatives.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes the run repeatable.")] = None,
    dtype: Annotated[
        options.DType | None, typer.Option(help="Default: the model's; float32 on the CPU.")
    ] = None,
    device_name: options.DeviceName = None,
    max_model_len: Annotated[int | None, typer.Option(min=2, help="Shorten the context.")] = None,
    num_blocks: Annotated[
        int | None, typer.Option(min=1, help="Cache blocks of 16 tokens. Default: as many as fit.")
    ] = None,
    num_host_blocks: Annotated[int, typer.Option(min=0, help="More, in host memory.")] = 0,
) -> None:
    """Draw samples from a transformers model. Text is put in its chat template, if it has one."""
    params = SamplingParams(
        n=n,
        max_tokens=max_tokens,
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        stop=stop,
        logprobs=logprobs,
    )
    if bool(prompts) == (source is not None):
        raise ValueError("give either prompts or --input")
    if source is None and (input_format or prompt_field or own_keys):
        raise ValueError("--input-format, --prompt-field and --own-key need --input")
    if resume and (overwrite or output is None):
        raise ValueError("--resume needs --output, and cannot go with --overwrite")
    typed = [
        Row(f"prompt {n}", {"prompt": text}, Format.text) for n, text in enumerate(prompts or ())
    ]
    reader = JobReader(params, seed, raw, prompt_field, own_keys or ())
    rows = typed if source is None else read_rows(source, input_format, prompt_field)
    jobs = [reader.read(index, row) for index, row in enumerate(rows)]
    check_output(
        output,
        prompts=[source] if source else [],
        model=options.model_files(model, output),
        image=(path for job in jobs for path in job.files()),
    )
    if named := {str(job.model) for job in jobs if job.model} - {model}:
        say(f"The input's model is {', '.join(sorted(named)):.200}; {model} answers.", stderr=True)

    sizes = {"max_model_len": max_model_len, "num_blocks": num_blocks}
    load = partial(
        _load, model, dtype or "auto", device_name, num_host_blocks=num_host_blocks, **sizes
    )
    if output is None:
        _to_screen(load, jobs)
    else:
        _to_file(load, jobs, OutputFile(output, jobs, overwrite, resume))


def _to_screen(load: Callable[[], "LLM"], jobs: list[Job]) -> None:
    done: set[int] = set()

    def show(job: Job, result: RequestOutput) -> None:
        _show(job, result, has_text=llm.get_tokenizer() is not None)
        done.add(job.index)

    with _interruptible(done, len(jobs), can_resume=False):
        llm = load()
        say(_summary(_run(llm, jobs, show)))


def _to_file(load: Callable[[], "LLM"], jobs: list[Job], file: OutputFile) -> None:
    with closing(file), _interruptible(file.done, len(jobs), file.can_resume):
        if file.done:
            say(f"{len(file.done):,} of {len(jobs):,} prompts are done already.", stderr=True)
        if left := [job for job in jobs if job.index not in file.done]:
            say(_summary(_run(load(), left, file.write)), stderr=is_stdout(file.path))
        file.finish()


def _run(llm: "LLM", jobs: list[Job], report: Callable[[Job, RequestOutput], None]) -> Stats:
    has_template = bool(getattr(llm.get_tokenizer(), "chat_template", None))
    prompts, params = [job.for_engine(has_template) for job in jobs], [job.params for job in jobs]
    try:
        llm.generate(prompts, params, on_result=lambda result: report(jobs[result.index], result))
    except (TypeError, ValueError) as error:
        if not (found := re.match(r"prompt (\d+)(.*)", str(error), re.DOTALL)):
            raise
        raise ValueError(jobs[int(found[1])].row.place + found[2]) from None
    return llm.stats


@contextmanager
def _interruptible(done: set[int], total: int, can_resume: bool) -> Iterator[None]:
    """Ctrl-C, or a scheduler's SIGTERM, ends the command with a count of what is done."""

    def terminate(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    usual = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        advice = " Run it again with --resume for the rest." * (can_resume and bool(done))
        say(f"Interrupted: {len(done):,} of {total:,} prompts are done.{advice}", stderr=True)
        number = signal.SIGTERM if signal.SIGTERM in interrupt.args else signal.SIGINT
        raise typer.Exit(128 + number) from None
    finally:
        signal.signal(signal.SIGTERM, usual)


def _load(*args: Any, **settings: Any) -> "LLM":
    from kvgrove.engine.llm import LLM
    from kvgrove.models.loading import ModelUnavailableError, require_transformers

    try:
        if not sys.stderr.isatty():
            require_transformers().logging.disable_progress_bar()
        return LLM(*args, **settings)
    except ModelUnavailableError as error:
        say(f"error: {error}", stderr=True)
        raise typer.Exit(_NO_MODEL) from None


def _show(job: Job, result: RequestOutput, has_text: bool) -> None:
    messages = job.prompt.get("messages")
    asked = messages[-1].get("content") if messages else job.prompt.get("prompt")
    _say_indented(f"Prompt {job.index}: ", str(asked or result.prompt_token_ids))
    for each in result.outputs:
        cut = " [...]" * (each.finish_reason == "length")
        _say_indented(f"  {each.index}: ", (each.text if has_text else str(each.token_ids)) + cut)
    say("")


def _say_indented(label: str, text: str) -> None:
    for number, line in enumerate(text.expandtabs(4).split("\n")):
        say((" " * len(label) if number else label) + line)


def _summary(stats: Stats) -> str:
    return (
        f"{stats.generated_tokens:,} tokens in {stats.seconds:.1f} s: "
        f"{stats.tokens_per_second:,.1f} tokens a second. Cache hit rate: {stats.hit_rate:.0%}. "
        f"KV reads saved: {stats.reads_saved:.0%}."
    )
