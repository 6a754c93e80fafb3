"""`kvgrove generate`."""

import re
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.cli import options
from kvgrove.cli.prompt_files import Job, check_results_path, read_jobs, results_file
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
        Path | None, typer.Option("--input", help="Text or JSON Lines: a prompt on each line.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write JSON Lines, as results finish.")
    ] = None,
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
    typed = [Job("", {"prompt": prompt}, params) for prompt in prompts or ()]
    jobs = typed if source is None else read_jobs(source, params)
    if output is not None:
        check_results_path(output, source, overwrite)

    sizes = {"num_blocks": num_blocks, "num_host_blocks": num_host_blocks}
    llm = _load(
        model, dtype or "auto", device_name, seed=seed, max_model_len=max_model_len, **sizes
    )
    as_chat = not raw and bool(getattr(llm.get_tokenizer(), "chat_template", None))
    to_screen = nullcontext(partial(_show, jobs, llm.get_tokenizer() is not None))
    with to_screen if output is None else results_file(output, jobs, overwrite) as report:
        try:
            asked = [job.prompt(as_chat) for job in jobs]
            llm.generate(asked, [job.params for job in jobs], on_result=report)
        except (TypeError, ValueError) as error:
            if not (found := re.match(r"prompt (\d+)", str(error))):
                raise
            place = jobs[int(found[1])].place
            raise ValueError(f"{place}: {error}" if place else str(error)) from None
    say(_summary(llm.stats))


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


def _show(jobs: list[Job], has_text: bool, result: RequestOutput) -> None:
    record = jobs[result.index].prompt(as_chat=False)
    asked = record["messages"][-1].get("content") if "messages" in record else record.get("prompt")
    _say_indented(f"Prompt {result.index}: ", str(asked or result.prompt_token_ids))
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
