"""Hit rate against capacity, as a figure."""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from kvgrove.bench.report import Row
from kvgrove.workloads.replay import CLAIRVOYANT, CURVES


def plot_hit_rates(rows: Sequence[Row], unlimited: float, title: str, block_size: int) -> Figure:
    figure = Figure(figsize=(7, 4.2))
    axes = figure.subplots()
    capacities = [row["capacity_blocks"] for row in rows]
    for curve in CURVES:
        style = "s--" if curve == CLAIRVOYANT else "o-"
        axes.plot(capacities, [row[curve] for row in rows], style, label=curve, markersize=4)
    axes.axhline(unlimited, color="gray", linestyle=":", label="unlimited cache")
    axes.set_xscale("log")
    axes.set_xticks(capacities, [f"{capacity:,}" for capacity in capacities])
    axes.tick_params("x", labelrotation=45 if len(capacities) > 7 else 0)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, max(1.08 * unlimited, 0.01))
    axes.set_xlabel(f"capacity, in blocks of {block_size} tokens")
    axes.set_ylabel("prompt tokens found in the cache")
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
