"""What `generate` and `score` share: a model, a file of prompts, and a run that can be resumed."""

import re
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import typer
from typer import Option

from kvgrove.bench.report import check_output, is_stdout
from kvgrove.cli import options
from kvgrove.cli.prompt_files.formats import Format, Row, read_rows
from kvgrove.cli.prompt_files.jobs import Job
from kvgrove.cli.prompt_files.outputs import OutputFile, Result
from kvgrove.cli.terminal import say

if TYPE_CHECKING:
    from kvgrove.engine.llm import LLM

Report = Callable[[Job, Result], None]
Compute = Callable[["LLM", list[Job], Report], str]  # reports each result, and returns a summary
Show = Callable[[Job, Any, bool], None]  # a job, its result, and whether tokens have a text

NO_MODEL = 3  # the exit status


class CacheDType(StrEnum):
    auto = "auto"
    fp8 = "fp8"
    fp8_e4m3 = "fp8_e4m3"
    fp8_e5m2 = "fp8_e5m2"


@dataclass(frozen=True)
class ModelOptions:
    title: ClassVar = "Model"

    model: Annotated[str, Option(help="A name on the Hugging Face Hub, or a folder.")]
    dtype: Annotated[
        options.DType | None, Option(help="Default: the model's; float32 on the CPU.")
    ] = None
    kv_cache_dtype: Annotated[
        CacheDType,
        Option(metavar="NAME", help="fp8 (or fp8_e4m3) and fp8_e5m2 round the cached K and V."),
    ] = CacheDType.auto
    device_name: options.DeviceName = None
    max_model_len: Annotated[int | None, Option(min=2, help="Shorten the context.")] = None
    num_blocks: Annotated[
        int | None, Option(min=1, help="Cache blocks of 16 tokens. Default: as many as fit.")
    ] = None
    num_host_blocks: Annotated[int, Option(min=0, help="More, in host memory.")] = 0

    def load(self, **settings: Any) -> "LLM":
        from kvgrove.engine.llm import LLM
        from kvgrove.models.loading import require_transformers

        with exit_if_no_model():
            if not sys.stderr.isatty():
                require_transformers().logging.disable_progress_bar()
            return LLM(
                self.model,
                self.dtype or "auto",
                self.device_name,
                kv_cache_dtype=self.kv_cache_dtype.value,
                max_model_len=self.max_model_len,
                num_blocks=self.num_blocks,
                num_host_blocks=self.num_host_blocks,
                **settings,
            )


@dataclass(frozen=True)
class FileOptions:
    title: ClassVar = "Input and output"

    source: Annotated[
        Path | None,
        Option(
            "--input",
            help="Prompts as text, JSON Lines, a JSON array, CSV, TSV, Parquet or one of OpenAI's "
            "batch files. - is standard input.",
        ),
    ] = None
    input_format: Annotated[
        Format | None, Option(help="Default: by the suffix, or else by the content.")
    ] = None
    prompt_field: Annotated[str | None, Option(help="The key or column that holds the prompt.")] = (
        None
    )
    own_keys: Annotated[
        list[str] | None,
        Option("--own-key", help="A key that is data, though named as a setting. Repeatable."),
    ] = None
    raw: Annotated[
        bool, Option("--raw", help="Continue the text, with no chat template around it.")
    ] = False
    output: Annotated[
        Path | None, Option(help="Write JSON Lines, as results finish. - is standard output.")
    ] = None
    resume: Annotated[
        bool, Option("--resume", help="Keep the results in --output, and add the rest.")
    ] = False
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --output.")] = False

    def rows(self, typed: Sequence[dict[str, Any]]) -> list[Row]:
        """Those of `--input`, or else those that were typed on the command line."""
        if bool(typed) == (self.source is not None):
            raise ValueError("give either prompts or --input")
        if self.resume and (self.overwrite or self.output is None):
            raise ValueError("--resume needs --output, and cannot go with --overwrite")
        if self.source is not None:
            return read_rows(self.source, self.input_format, self.prompt_field)
        if self.input_format or self.prompt_field or self.own_keys:
            raise ValueError("--input-format, --prompt-field and --own-key need --input")
        return [Row(f"prompt {n}", record, Format.text) for n, record in enumerate(typed)]


@contextmanager
def exit_if_no_model() -> Iterator[None]:
    from kvgrove.models.loading import ModelUnavailableError

    try:
        yield
    except ModelUnavailableError as error:
        say(f"error: {error}", stderr=True)
        raise typer.Exit(NO_MODEL) from None


def check_run(jobs: list[Job], model: str, files: FileOptions, **reads: Iterable[Path]) -> None:
    """Refuse an output that the run reads. `reads` has the files that only this command reads."""
    check_output(
        files.output,
        prompts=[files.source] if files.source else [],
        model=options.model_files(model, files.output),
        image=(path for job in jobs for path in job.files()),
        **reads,
    )
    if named := {str(job.model) for job in jobs if job.model} - {model}:
        say(f"The input's model is {', '.join(sorted(named)):.200}; {model} answers.", stderr=True)


def run(
    jobs: list[Job], load: Callable[[], "LLM"], files: FileOptions, compute: Compute, show: Show
) -> None:
    if files.output is None:
        _to_screen(jobs, load, compute, show)
    else:
        _to_file(jobs, load, compute, OutputFile(files.output, jobs, files.overwrite, files.resume))


def engine_prompts(llm: "LLM", jobs: Iterable[Job]) -> list[dict[str, Any]]:
    has_template = bool(getattr(llm.get_tokenizer(), "chat_template", None))
    return [job.for_engine(has_template) for job in jobs]


@contextmanager
def naming_rows(jobs: Sequence[Job]) -> Iterator[None]:
    """The engine names a prompt by its index in the call, and the user needs its line."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not (found := re.match(r"prompt (\d+)(.*)", str(error), re.DOTALL)):
            raise
        raise ValueError(jobs[int(found[1])].row.place + found[2]) from None


def say_prompt(job: Job, tokens: list[int]) -> None:
    messages = job.prompt.get("messages")
    asked = messages[-1].get("content") if messages else job.prompt.get("prompt")
    say_indented(f"Prompt {job.index}: ", str(asked or tokens))


def say_indented(label: str, text: str) -> None:
    for number, line in enumerate(text.expandtabs(4).split("\n")):
        say((" " * len(label) if number else label) + line)


def _to_screen(jobs: list[Job], load: Callable[[], "LLM"], compute: Compute, show: Show) -> None:
    done: set[int] = set()

    def report(job: Job, result: Result) -> None:
        show(job, result, llm.get_tokenizer() is not None)
        done.add(job.index)

    with _interruptible(done, len(jobs), can_resume=False):
        llm = load()
        say(compute(llm, jobs, report))


def _to_file(
    jobs: list[Job], load: Callable[[], "LLM"], compute: Compute, file: OutputFile
) -> None:
    with closing(file), _interruptible(file.done, len(jobs), file.can_resume):
        if file.done:
            say(f"{len(file.done):,} of {len(jobs):,} prompts are done already.", stderr=True)
        if left := [job for job in jobs if job.index not in file.done]:
            say(compute(load(), left, file.write), stderr=is_stdout(file.path))
        file.finish()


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
