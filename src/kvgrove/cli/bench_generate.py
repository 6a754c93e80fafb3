"""`kvgrove bench generate`."""

from collections import Counter
from dataclasses import asdict, replace
from enum import StrEnum
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvgrove.bench import report
from kvgrove.cli import options, random_model
from kvgrove.cli.random_model import size_option
from kvgrove.cli.terminal import say, show_table
from kvgrove.runtime.extras import require

if TYPE_CHECKING:
    from kvgrove.bench.generate import Timing, Workload


class Peer(StrEnum):
    flashinfer = "flashinfer"
    unshared = "unshared"
    transformers = "transformers"
    none = "none"


def bench_generate(
    prompts: Annotated[int | None, size_option("Prompts.", 16, 2)] = None,
    prompt_tokens: Annotated[int | None, size_option("Tokens in each.", 4096, 512)] = None,
    samples: Annotated[int, typer.Option("-n", "--samples", min=1, help="For each prompt.")] = 16,
    new_tokens: Annotated[int | None, size_option("Tokens in a sample.", 256, 16)] = None,
    shape: random_model.ShapeName = random_model.Shape.llama,
    layers: random_model.Layers = None,
    hidden_size: random_model.HiddenSize = None,
    vocab_size: random_model.VocabSize = None,
    peers: Annotated[
        list[Peer] | None, typer.Option("--peer", help="Repeatable. Default: all that can run.")
    ] = None,
    short_prompts: Annotated[
        int, typer.Option(min=1, help="Prompts in the comparison with transformers, at most.")
    ] = 2,
    short_new_tokens: Annotated[int, typer.Option(min=1, help="And new tokens, at most.")] = 32,
    dtype: random_model.DType = None,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
) -> None:
    """Time rollouts from a real model's shape with random weights, or from a toy on the CPU."""
    require("transformers", "bench generate")

    from kvgrove.bench.generate import Workload
    from kvgrove.runtime.backend import resolve_device

    report.check_output(json_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    model = random_model.RandomModel(layers, hidden_size, vocab_size, dtype, device, seed, shape)
    has_flashinfer = on_gpu and model.dtype != "float32" and find_spec("flashinfer") is not None
    if Peer.flashinfer in (peers or ()) and not has_flashinfer:
        raise ValueError("--peer flashinfer needs FlashInfer, a GPU, and float16 or bfloat16")
    is_hybrid = shape == random_model.Shape.hybrid
    if not peers:  # generate_batch is only known to run models without states
        is_left_out = {Peer.flashinfer: not has_flashinfer, Peer.transformers: is_hybrid}
        peers = [peer for peer in Peer if not is_left_out.get(peer)]

    workload = Workload(
        prompts or (16 if on_gpu else 2),
        prompt_tokens or (4096 if on_gpu else 512),
        samples,
        new_tokens or (256 if on_gpu else 16),
    )
    short = replace(
        workload,
        prompts=min(workload.prompts, short_prompts),
        new_tokens=min(workload.new_tokens, short_new_tokens),
    )
    model.describe()
    say(f"{workload}.")
    sizes = {"workload": asdict(workload), "short_workload": asdict(short)}
    with model.recording(json_path, **sizes) as figures, model.built() as built:
        _measure(built, workload, short, peers, seed, figures)


def _measure(
    model: Any,
    workload: "Workload",
    short: "Workload",
    peers: list[Peer],
    seed: int,
    figures: dict[str, Any],
) -> None:
    """Print each figure, and add it to `figures`, as soon as it is known."""
    from kvgrove.bench.generate import Contender, time_generate_batch

    def note(name: str, timing: "Timing") -> "Timing":
        figures[name] = asdict(timing)
        line = f"{name}: {timing.tokens_per_second:,.0f} tokens a second ({timing.seconds:.2f} s)"
        if timing.decode_step_ms is not None:
            line += f", decode step {timing.decode_step_ms:.2f} ms"
        if timing.outside_graph is not None:
            line += f" ({timing.outside_graph:.1%} of it outside the CUDA graph)"
        say(line + (f", {timing.reads_saved:.0%} of KV reads saved" if timing.reads_saved else ""))
        return timing

    engine = Contender("kvgrove", model, workload, seed)
    ours = note("kvgrove", engine.time(workload))
    if model.device.type == "cuda":
        figures["overhead_gib"] = engine.overhead_bytes() / 2**30
        say(f"Memory outside weights and cache: {figures['overhead_gib']:.2f} GiB")
    ours_short = engine.time(short) if Peer.transformers in peers else ours
    del engine

    for peer in (peer for peer in (Peer.flashinfer, Peer.unshared) if peer in peers):
        theirs = note(peer.value, Contender(peer, model, workload, seed).time(workload))
        if theirs.decode_step_ms and ours.decode_step_ms:
            figures[f"step_speedup_over_{peer}"] = ratio = (
                theirs.decode_step_ms / ours.decode_step_ms
            )
            say(f"Decode step speed-up over {peer}: {ratio:.2f}x")
    if Peer.transformers in peers:
        say(f"Shortened to {short}:")
        note("kvgrove_short", ours_short)
        theirs = note("transformers_short", time_generate_batch(model, short, seed))
        figures["speedup_over_transformers"] = ratio = theirs.seconds / ours_short.seconds
        say(f"Speed-up over transformers' generate_batch: {ratio:.2f}x")

    # Last, since a profiler slows every later launch.
    _show_profile(Contender("kvgrove", model, workload, seed).profile(workload), figures)


def _show_profile(activity: list[tuple[str, float, float]], figures: dict[str, Any]) -> None:
    from kvgrove.bench.generate import busy_times, idle_share

    if not activity:
        say("The idle share is unknown: the profiler saw no step in which every sample decodes.")
        return
    figures["idle_share"] = idle_share(activity)
    say(f"Device idle during decode steps: {figures['idle_share']:.1%}")
    times = Counter(busy_times([(name[:70], start, end) for name, start, end in activity]))
    rows = ([name, f"{took / times.total():.1%}"] for name, took in times.most_common(8))
    show_table(["kernel", "of busy time"], rows)
