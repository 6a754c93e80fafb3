"""`kvgrove bench pool`."""

from collections.abc import Sequence
from typing import Annotated

import typer

from kvgrove.bench.report import Row, check_output, write_csv, write_json
from kvgrove.cli.options import CsvPath, JsonPath
from kvgrove.cli.terminal import progress, say, show_table
from kvgrove.runtime.scalars import check_int

_COUNTS = (10, 50, 100, 500, 1000)
_TIMES = ("get_mean_us", "get_worst_us", "free_mean_us", "free_worst_us")


def pool(
    num_gpu_blocks: Annotated[int, typer.Option(min=2, help="Blocks in the pool.")] = 100_000,
    num_iteration: Annotated[int, typer.Option(min=1, help="Cycles of get and free.")] = 1000,
    allocate_blocks: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="Blocks in one get; give several.", show_default="10 50 100 500 1000"
        ),
    ] = None,
    hashed: Annotated[
        bool, typer.Option("--hashed", help="Keep every block cached, so that each get evicts.")
    ] = False,
    json: JsonPath = None,
    csv: CsvPath = None,
) -> None:
    """Time getting and freeing blocks, beside vLLM's pool where it is installed."""
    from kvgrove.bench import pool as bench

    usable = num_gpu_blocks - 1
    counts = allocate_blocks or [count for count in _COUNTS if count <= usable] or [usable]
    for count in counts:
        check_int("--allocate-blocks, which must fit beside the null block,", count, 1, usable)
    check_output(json, csv)

    makers = {"kvgrove": bench.OURS}
    try:
        makers["vLLM"] = bench.vllm_pool()
    except Exception as error:  # a broken install can raise anything
        say(f"vLLM is left out: {error}", stderr=True)
    building = bench.measure_building(makers, num_gpu_blocks)
    cycles = [
        bench.measure_cycles(makers, num_gpu_blocks, count, num_iteration, hashed)
        for count in progress(counts, "Timing")
    ]

    host = bench.describe_host()
    say(f"{num_gpu_blocks:,} blocks, {num_iteration:,} cycles, times in microseconds")
    say(", ".join(f"{name}: {version}" for name, version in host.items()))
    speedup = ["vs vLLM"] * (len(makers) > 1)
    show_table(
        ["pool", "blocks", "get mean", "get worst", "free mean", "free worst", *speedup],
        (
            [row["pool"], f"{row['blocks']:,}", *(f"{row[key]:,.1f}" for key in _TIMES), *ratio]
            for rows in cycles
            for row, ratio in _with_speedup(rows, "get_mean_us", "free_mean_us")
        ),
    )
    show_table(
        ["pool", "bytes a block", "construct", *speedup],
        (
            [row["pool"], f"{row['bytes_per_block']:,.0f}", f"{row['construct_us']:,.0f}", *ratio]
            for row, ratio in _with_speedup(building, "construct_us")
        ),
    )
    flat = [row for rows in cycles for row in rows]
    if json:
        setup = {"num_gpu_blocks": num_gpu_blocks, "num_iteration": num_iteration, "hashed": hashed}
        write_json(json, {"machine": host, **setup, "cycles": flat, "construction": building})
    if csv:
        write_csv(csv, flat)


def _with_speedup(rows: Sequence[Row], *times: str) -> list[tuple[Row, list[str]]]:
    """Our row and vLLM's, if it ran, each with its cell of the last column."""
    if len(rows) == 1:
        return [(rows[0], [])]
    ours, theirs = (sum(row[key] for key in times) for row in rows)
    return [(rows[0], [f"{theirs / ours:.2f}x"]), (rows[1], [""])]
