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
    shape: random_model.ShapeName = random_model.Shape.qwen,
    layers: random_model.Layers = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, after one that warms up.")] = 3,
    dtype: random_model.DType = None,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time training on a real model's shape with random weights, or on a toy on the CPU."""
    parts = parts or [part for part in Part if part != Part.grpo]
    require("trl" if Part.grpo in parts else "transformers", "bench train")

    from kvgrove.bench import train
    from kvgrove.bench.measure import Bench
    from kvgrove.runtime.backend import resolve_device

    report.check_output(json_path)
    device = resolve_device(device_name)
    model = random_model.RandomModel(layers, None, None, dtype, device, seed, shape)
    bench = Bench.on(str(device), options.torch_dtype(model.dtype), seed)
    known = train.WORKLOADS if device.type == "cuda" else train.TOYS
    workloads = {name.value: known[name] for name in names or WorkloadName}
    model.settings["repeats"] = repeats
    model.describe()

    sizes = {name: asdict(groups) for name, groups in workloads.items()}
    with model.recording(json_path, workloads=sizes) as results, model.built() as built:
        for name, groups in workloads.items():
            say(f"{name}: {groups}")
            rows = groups.draw(model.sizes.vocab_size, seed)
            for part in parts:
                if part == Part.packing:
                    figures = train.time_packing(rows, repeats)
                elif part == Part.attention:
                    figures = train.time_attention(rows, bench, repeats)
                elif part == Part.whole_pass:
                    figures = train.time_pass(built, rows, bench, repeats)
                else:
                    figures = _time_grpo(built, groups, repeats, seed)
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
        if (count := own.get("micro_batches", 1)) > 1:
            memory += f" in {count} micro-batches"
        ratio = "" if name == "kvgrove" else f" ({own['ms'] / figures['kvgrove']['ms']:.2f}x)"
        pieces.append(f"{name} {own['ms']:,.1f} ms{memory}{ratio}")
    return ", ".join(pieces)
