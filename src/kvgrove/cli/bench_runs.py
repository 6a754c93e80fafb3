"""`kvgrove bench vllm` and `kvgrove bench llm`: whole runs on the user's own model."""

from dataclasses import asdict
from enum import StrEnum
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.bench.runs import WORKLOADS, Setup, Timing, Workload
from kvgrove.cli import options, vllm_args
from kvgrove.cli.terminal import say, show_table
from kvgrove.runtime.extras import require


class WorkloadName(StrEnum):
    rollouts = "rollouts"
    agents = "agents"
    math = "math"
    system_prompt = "system-prompt"
    unshared = "unshared"
    one_request = "one-request"
    prefill = "prefill"
    beams = "beams"


class Feature(StrEnum):
    streaming = "async"
    penalty = "penalty"
    json = "json"
    json_max_length = "json-max-length"


Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")]
Workloads = Annotated[
    list[WorkloadName] | None,
    typer.Option("--workload", help="Repeatable. Default: all but beams."),
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Read none of the model's weights.")
]
Repeats = Annotated[int, typer.Option(min=1, help="The fastest run counts.")]

_USUAL = [name for name in WorkloadName if name != WorkloadName.beams]
_HEADINGS = ("Workload", "Shared + prompts x own, samples x new")


def bench_vllm(
    model: Model,
    names: Workloads = None,
    baseline: Annotated[str, typer.Option(help="The backend to compare with.")] = "auto",
    random_weights: RandomWeights = False,
    vllm_json: vllm_args.Option = "{}",
    repeats: Repeats = 2,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time whole runs of vLLM on your model, with kvgrove and with vLLM's default backend."""
    settings = vllm_args.read(vllm_json, model="MODEL", attention_backend="--baseline")
    if random_weights:
        settings["load_format"] = "dummy"
    report.check_output(json_path, model=options.model_files(model, json_path))
    require("vllm", "bench vllm")

    from kvgrove.bench.vllm import compare

    setup = Setup(model, settings, _workloads(names), repeats, seed, say)
    ours, theirs = compare(setup, baseline)
    figures, rows = {}, []
    for name in _timed(setup, ours, theirs):
        own, other = ours.seconds[name], theirs.seconds[name]
        figures[name] = {"seconds": own, "baseline_seconds": other, "speedup": other / own}
        sizes = str(setup.workloads[name])
        rows.append((name, sizes, f"{other:.2f}", f"{own:.2f}", f"{other / own:.2f}x"))
    show_table((*_HEADINGS, f"{baseline}, s", f"{ours.name}, s", "Speed-up"), rows)
    _save(json_path, setup, figures, baseline=baseline, vllm=version("vllm"))


def bench_llm(
    model: Model,
    names: Workloads = None,
    features: Annotated[
        list[Feature] | None, typer.Option("--with", help="Repeatable. Time this feature too.")
    ] = None,
    with_vllm: Annotated[
        bool | None, typer.Option("--vllm/--no-vllm", help="Default: if it is installed.")
    ] = None,
    random_weights: RandomWeights = False,
    vllm_json: vllm_args.Option = "{}",
    repeats: Repeats = 2,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time whole runs of kvgrove's LLM on your model, beside vLLM with its defaults."""
    settings = vllm_args.read(vllm_json, model="MODEL")
    report.check_output(json_path, model=options.model_files(model, json_path))
    require("transformers", "bench llm")
    if with_vllm is None:
        with_vllm = find_spec("vllm") is not None
    elif with_vllm:
        require("vllm", "--vllm")

    from kvgrove.bench.llm import compare

    setup = Setup(model, settings, _workloads(names), repeats, seed, say)
    timings: list[Timing] = []
    try:
        timings.extend(compare(setup, features or [], with_vllm, random_weights))
    finally:
        if timings:  # even if vLLM then failed
            peer = version("vllm") if with_vllm else None
            _save(json_path, setup, _show(setup, timings), random_weights=random_weights, vllm=peer)


def _workloads(names: list[WorkloadName] | None) -> dict[str, Workload]:
    return {name: WORKLOADS[name] for name in names or _USUAL}


def _show(setup: Setup, timings: list[Timing]) -> dict[str, Any]:
    """Prints a table of each run beside the first, and returns its figures."""
    figures, rows = {}, []
    for name in _timed(setup, timings[0]):
        plain = timings[0].seconds[name]
        seconds = {each.name: each.seconds[name] for each in timings if name in each.seconds}
        figures[name] = {"seconds": seconds}
        for run, took in seconds.items():
            rows.append(
                (name, str(setup.workloads[name]), run, f"{took:.2f}", f"{took / plain:.2f}x")
            )
    show_table((*_HEADINGS, "Run", "Seconds", "Of kvgrove's"), rows)
    return figures


def _timed(setup: Setup, *timings: Timing) -> list[str]:
    """The workloads that all of them ran. The user is told of the rest."""
    timed = [name for name in setup.workloads if all(name in each.seconds for each in timings)]
    for name, workload in setup.workloads.items():
        if name not in timed:
            say(f"{name} is left out: it needs a context of {workload.row_tokens:,} tokens.")
    return timed


def _save(path: Path | None, setup: Setup, figures: dict[str, Any], **settings: Any) -> None:
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.timing import describe_machine

    if path:
        settings |= {"model": setup.model, "repeats": setup.repeats, "seed": setup.seed}
        settings["vllm_args"] = setup.options
        settings["workloads"] = {name: asdict(setup.workloads[name]) for name in figures}
        machine = describe_machine(resolve_device(None))
        report.write_json(path, {"machine": machine, "settings": settings, "results": figures})
