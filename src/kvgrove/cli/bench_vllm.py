"""`kvgrove bench vllm`."""

from dataclasses import asdict
from enum import StrEnum
from importlib.metadata import version
from typing import Annotated

import typer

from kvgrove.bench import report
from kvgrove.cli import options
from kvgrove.cli.bench_score import _read_object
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


def bench_vllm(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")],
    names: Annotated[
        list[WorkloadName] | None, typer.Option("--workload", help="Repeatable. Default: all.")
    ] = None,
    baseline: Annotated[str, typer.Option(help="The backend to compare with.")] = "auto",
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Read only the model's config.")
    ] = False,
    vllm_args: Annotated[str, typer.Option(help="More arguments of vllm.LLM, in JSON.")] = "{}",
    repeats: Annotated[int, typer.Option(min=1, help="The fastest run counts.")] = 2,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time whole runs of vLLM on your model, with kvgrove and with vLLM's default backend."""
    settings = _read_object("--vllm-args", vllm_args)
    if taken := sorted(settings.keys() & {"model", "attention_backend"}):
        raise ValueError(f"--vllm-args cannot set {taken[0]}: MODEL and --baseline do")
    if random_weights:
        settings["load_format"] = "dummy"
    report.check_output(json_path, model=options.model_files(model, json_path))
    require("vllm", "bench vllm")

    from kvgrove.bench.vllm import WORKLOADS, Job, compare
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.timing import describe_machine

    workloads = {name.value: WORKLOADS[name] for name in names or WorkloadName}
    ours, theirs = compare(Job(model, settings, workloads, repeats, seed), baseline)

    figures, rows = {}, []
    for name, workload in workloads.items():
        if name in ours.seconds and name in theirs.seconds:
            own, other = ours.seconds[name], theirs.seconds[name]
            figures[name] = {"seconds": own, "baseline_seconds": other, "speedup": other / own}
            rows.append((name, str(workload), f"{other:.2f}", f"{own:.2f}", f"{other / own:.2f}x"))
        else:
            say(f"{name} is left out: it needs a context of {workload.row_tokens:,} tokens.")
    sizes = "Shared + prompts x own, samples x new"
    show_table(("Workload", sizes, f"{baseline}, s", f"{ours.backend}, s", "Speed-up"), rows)

    if json_path:
        used = {"model": model, "baseline": baseline, "repeats": repeats, "seed": seed}
        used |= {"vllm": version("vllm"), "vllm_args": settings}
        used["workloads"] = {name: asdict(workloads[name]) for name in figures}
        machine = describe_machine(resolve_device(None))
        report.write_json(json_path, {"machine": machine, "settings": used, "results": figures})
