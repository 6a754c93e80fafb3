"""`kvgrove replay`."""

from itertools import product
from pathlib import Path
from typing import Annotated

import typer

from kvgrove.bench import report
from kvgrove.cli.options import CsvPath, JsonPath, PlotPath
from kvgrove.cli.terminal import printable, progress, say, show_table
from kvgrove.workloads.traces import MOONCAKE_CHUNK_TOKENS, Request, read_trace, trace_files

_USUAL_BLOCK_SIZE = 16


def replay(
    trace: Annotated[Path, typer.Argument(help="A Mooncake or RAGPulse trace, or its folder.")],
    capacity: Annotated[
        list[int] | None,
        typer.Option(min=1, help="Blocks in the cache; give several.", show_default="a sweep"),
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(min=1, help="Tokens in a block.", show_default="512 for Mooncake, else 16"),
    ] = None,
    plot: PlotPath = None,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Replay a request trace: the hit rate of each eviction policy, at each capacity."""
    from kvgrove.workloads.replay import CURVES, Replay

    report.check_plot_output(plot)
    report.check_output(json, csv, plot, trace=trace_files(trace))
    requests = read_trace(trace)
    block_size = block_size or _natural_block_size(requests)
    run = Replay(requests, block_size)
    capacities = sorted(set(capacity or _sweep(run.distinct_blocks)))

    rates = {
        (blocks, curve): run.hit_rate(curve, blocks)
        for blocks, curve in progress(list(product(capacities, CURVES)), "Replaying")
    }
    rows = [
        {"capacity_blocks": blocks, "capacity_tokens": blocks * block_size}
        | {curve: rates[blocks, curve] for curve in CURVES}
        for blocks in capacities
    ]
    unlimited = run.unlimited_hit_rate()

    say(
        f"{trace}: {len(requests):,} requests, {run.prompt_tokens:,} prompt tokens, "
        f"{run.distinct_blocks:,} distinct blocks of {block_size}"
    )
    show_table(
        ["blocks", "tokens", *CURVES],
        [
            [
                f"{blocks:,}",
                f"{blocks * block_size:,}",
                *(f"{rates[blocks, c]:.2%}" for c in CURVES),
            ]
            for blocks in capacities
        ]
        + [["unlimited", "", *[f"{unlimited:.2%}"] * len(CURVES)]],
    )
    for blocks in capacities:
        if too_long := sum(prompt.size > blocks for prompt in run.prompts):
            say(f"Prompts that were cut to fit {blocks:,} blocks: {too_long:,}", stderr=True)
    if json:
        setup = {"trace": str(trace), "block_size": block_size}
        report.write_json(json, {**setup, "hit_rates": rows, "unlimited": unlimited})
    if csv:
        report.write_csv(csv, rows)
    if plot:
        from kvgrove.bench.replay_plot import plot_hit_rates

        title = printable(trace.resolve().name)
        report.write_plot(plot, plot_hit_rates(rows, unlimited, title, block_size))


def _natural_block_size(requests: list[Request]) -> int:
    """Mooncake's ids cannot show sharing of less than a whole chunk."""
    kinds = (kind for request in requests for (kind, _), _ in request.chunks)
    return MOONCAKE_CHUNK_TOKENS if next(kinds, None) == "prefix" else _USUAL_BLOCK_SIZE


def _sweep(distinct_blocks: int) -> list[int]:
    """Powers of four, up to about the size that holds the whole trace."""
    return [max(2 ** distinct_blocks.bit_length() // 4**step, 1) for step in range(5)]
