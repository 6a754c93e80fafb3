"""`kvgrove bench attention`."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

import typer

from kvgrove.bench import report
from kvgrove.bench.batches import REFERENCE_TREES
from kvgrove.cli import batches, options
from kvgrove.cli.terminal import printable, progress, say, show_table
from kvgrove.runtime.scalars import check_int

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kvgrove.bench.attention import Result

_CONTENDERS = {
    "floor": "floor",
    "kvgrove": "kvgrove",
    "unshared": "unshared",
    "plain": "plain",
    "wrapper": "wrapper",
    "sdpa": "gather+SDPA",
    "flashinfer": "FlashInfer",
}


def bench_attention(
    trees: batches.Trees = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="The 14 reference trees, with their own defaults.")
    ] = False,
    rollouts: batches.Rollouts = None,
    trace: batches.Trace = None,
    requests: batches.Requests = 32,
    start: batches.Start = 0,
    q_heads: Annotated[
        int | None, typer.Option(min=1, help="Query heads. Default: 32, or 64 with --reference.")
    ] = None,
    kv_heads: options.KvHeads = 8,
    head_dim: options.HeadSize = 128,
    block_size: Annotated[
        int | None, typer.Option(min=1, help="Default: 16 tokens, or 32 with --reference.")
    ] = None,
    dtype: Annotated[
        options.DType | None, typer.Option(help="Default: float16 on a GPU, float32 on the CPU.")
    ] = None,
    queries: Annotated[int, typer.Option(min=1, help="In each row: its last tokens.")] = 1,
    mla: Annotated[
        bool, typer.Option("--mla", help="A latent cache of 512 + 64, in place of the KV heads.")
    ] = False,
    fp8: Annotated[bool, typer.Option("--fp8", help="An e4m3 cache.")] = False,
    deterministic: Annotated[
        bool, typer.Option("--deterministic", help="Plan in that mode.")
    ] = False,
    device_plan: Annotated[bool, typer.Option("--device-plan", help="Plan on the GPU.")] = False,
    wrapper: Annotated[
        bool, typer.Option("--wrapper", help="Also time kvgrove.compat.flashinfer.")
    ] = False,
    device_name: options.DeviceName = None,
    seed: options.Seed = 0,
    json_path: options.JsonPath = None,
    csv_path: options.CsvPath = None,
    plot_path: options.PlotPath = None,
) -> None:
    """Check attention against float64, then time it beside the floor and its peers.

    With no batch named, it runs made-up rollouts. With --fp8, --deterministic or --device-plan,
    "plain" is kvgrove without them.
    """
    from kvgrove.attn.shapes import Geometry
    from kvgrove.bench.attention import measure
    from kvgrove.bench.timing import describe_machine
    from kvgrove.bench.workload import Workload
    from kvgrove.runtime.backend import resolve_device

    for output in (json_path, csv_path):
        report.check_output(output)
        report.check_spares_trace(output, trace)
    report.check_plot_output(plot_path)
    device = resolve_device(device_name)
    on_gpu = device.type == "cuda"
    if device_plan and not on_gpu:
        raise ValueError(f"--device-plan needs a GPU, but the device is {device}")
    kv_heads, head_dim = (1, 576) if mla else (kv_heads, check_int("--head-dim", head_dim, 1, 256))
    dtype = dtype or (options.DType.float16 if on_gpu else options.DType.float32)
    usual_heads, usual_block = (64, 32) if reference else (32, 16)
    geometry = Geometry(q_heads or usual_heads, kv_heads, head_dim, block_size or usual_block)
    trees = [*(REFERENCE_TREES if reference else ()), *(trees or ())]
    span = range(start, start + requests)
    chosen = batches.choose_batches(trees, rollouts, trace, span, geometry.block_size, seed, on_gpu)
    features = {"fp8": fp8, "deterministic": deterministic, "device_plan": device_plan}
    workload = Workload(geometry, options.torch_dtype(dtype), device, queries, **features)

    machine = describe_machine(device)
    setting = (
        f"{machine['hardware']}, {dtype}, {geometry.q_heads}/{kv_heads} heads of {head_dim}, "
        f"blocks of {geometry.block_size}"
        + (f", {queries:,} queries a row" if queries > 1 else "")
        + "".join(f", {name.replace('_', ' ')}" for name, asked in features.items() if asked)
    )
    say(f"{setting}. Times are in microseconds.")
    results = [
        measure(batch, workload, seed, wrapper) for batch in progress(chosen, "Checking and timing")
    ]
    _show(results)

    settings = {
        **geometry._asdict(),
        "dtype": dtype.value,
        "queries": queries,
        **features,
        "seed": seed,
    }
    rows = [asdict(result) for result in results]
    if json_path:
        report.write_json(json_path, {"machine": machine, "settings": settings, "results": rows})
    if csv_path:
        report.write_csv(csv_path, [row | settings | machine for row in rows])
    if plot_path:
        report.write_plot(plot_path, _plot(results, setting))


def _times(results: Sequence["Result"]) -> dict[str, list[float]]:
    """Each contender that ran on every batch, by its label."""
    columns = {
        label: [getattr(result, f"{name}_us") for result in results]
        for name, label in _CONTENDERS.items()
    }
    return {label: column for label, column in columns.items() if None not in column}


def _show(results: Sequence["Result"]) -> None:
    times = _times(results) | {"planning": [result.plan_us for result in results]}
    speedup = geometric_mean(result.speedup for result in results)
    rows = [
        [
            result.batch,
            f"{result.rows:,}",
            f"{result.distinct_tokens / result.attended_tokens:.1%}",
            *(f"{column[index]:,.1f}" for column in times.values()),
            f"{result.speedup:.2f}x",
        ]
        for index, result in enumerate(results)
    ]
    if len(results) > 1:
        means = (f"{geometric_mean(column):,.1f}" for column in times.values())
        rows.append(["geometric mean", "", "", *means, f"{speedup:.2f}x"])
    show_table(["batch", "rows", "distinct", *times, "speed-up"], rows)

    baselines = " or ".join(sorted({_CONTENDERS[result.baseline] for result in results}))
    say(
        f"Checked against float64: relative error {max(r.relative_error for r in results):.1e}, "
        f"largest error {max(r.largest_error for r in results):.1e}."
    )
    say(f"Speed-up over {baselines}: {speedup:.2f}x")


def _plot(results: Sequence["Result"], title: str) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1.2 + 0.32 * len(results)))
    axes = figure.subplots()
    for (label, column), marker in zip(_times(results).items(), "|ox+^sD", strict=False):
        axes.plot(column, range(len(results)), marker, label=label, markersize=7)
    labels = [printable(result.batch) for result in results]
    axes.set_yticks(range(len(results)), labels, fontsize=8, parse_math=False)
    axes.set(xscale="log", xlabel="microseconds", ylim=(len(results) - 0.5, -0.5))
    axes.set_title(title, fontsize=10, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure
