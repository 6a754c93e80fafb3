"""`kvgrove bench train`."""

from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import options, random_model
from kvgrove.cli.terminal import say
from kvgrove.runtime.extras import require

if TYPE_CHECKING:
    from kvgrove.bench.train import Figures, Groups


class Part(StrEnum):
    packing = "packing"
    attention = "attention"
    whole_pass = "pass"
    grpo = "grpo"


class WorkloadName(StrEnum):
    long_prompt = "long-prompt"
    agents = "agents"
    code = "code"
    math = "math"
    unshared = "unshared"


def bench_train(
    parts: Annotated[
        list[Part] | None, typer.Option("--part", help="Repeatable. Default: all but grpo.")
    ] = None,
    names: Annotated[
        list[WorkloadName] | None, typer.Option("--workload", help="Repeatable. Default: all.")
    ] = None,
    layers: Annotated[int | None, random_model.size_option("Layers.", 28, 2)] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after one that warms up.")] = 3,
    dtype: random_model.DType = None,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time training on Qwen2.5-1.5B's shape with random weights, or on a toy on the CPU."""
    parts = parts or [part for part in Part if part != Part.grpo]
    require("trl" if Part.grpo in parts else "transformers", "bench train")

    from kvgrove.bench import train
    from kvgrove.bench.measure import Bench
    from kvgrove.runtime.backend import resolve_device
    from kvgrove.runtime.timing import describe_machine

    report.check_output(json_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    dtype = dtype or (options.DType.bfloat16 if on_gpu else options.DType.float32)
    bench = Bench.on(str(device), options.torch_dtype(dtype), seed)
    known = train.WORKLOADS if on_gpu else train.TOYS
    workloads = {name.value: known[name] for name in names or WorkloadName}
    layers, vocab_size = layers or (28 if on_gpu else 2), 151_936 if on_gpu else 1024
    settings = {"layers": layers, "dtype": dtype.value, "seed": seed, "repeats": repeats}
    machine = describe_machine(device)
    say(", ".join(f"{key}: {value}" for key, value in (machine | settings).items()))

    sizes = {name: asdict(groups) for name, groups in workloads.items()}
    with (
        report.recording(json_path, machine, settings | {"workloads": sizes}) as results,
        random_model.running_on(device),
    ):
        model = train.random_qwen(layers, vocab_size, bench)
        for name, groups in workloads.items():
            say(f"{name}: {groups}")
            rows = groups.draw(vocab_size, seed)
            for part in parts:
                if part == Part.packing:
                    figures = train.time_packing(rows, repeats)
                elif part == Part.attention:
                    figures = train.time_attention(rows, bench, repeats)
                elif part == Part.whole_pass:
                    figures = train.time_pass(model, rows, bench, repeats)
                else:
                    figures = _time_grpo(model, groups, repeats, seed)
                results.setdefault(name, {})[part.value] = figures
                say(f"  {part.value}: {_describe(figures) or 'it needs prompts with samples'}")


def _time_grpo(model: Any, groups: "Groups", repeats: int, seed: int) -> "Figures":
    """Always 4 prompts with 16 samples each."""
    from kvgrove.bench import grpo
    from kvgrove.bench.generate import Workload

    if not groups.prompt_tokens:
        return {}
    workload = Workload(
        prompts=4, prompt_tokens=groups.prompt_tokens, samples=16, new_tokens=groups.sample_tokens
    )
    contenders: list[grpo.Contender] = ["kvgrove", grpo.usual_peer(model.device)]
    timings = {name: grpo.time_step(name, model, workload, repeats, seed) for name in contenders}
    return {
        name: {"ms": 1e3 * each.seconds, "rollout_ms": 1e3 * each.rollout_seconds}
        for name, each in timings.items()
    }


def _describe(figures: "Figures") -> str:
    pieces = []
    for name, own in figures.items():
        memory = f" and {own['peak_gib']:.1f} GiB" if "peak_gib" in own else ""
        ratio = "" if name == "kvgrove" else f" ({own['ms'] / figures['kvgrove']['ms']:.2f}x)"
        pieces.append(f"{name} {own['ms']:,.1f} ms{memory}{ratio}")
    return ", ".join(pieces)
