"""Attention's results as figures. The rows are those of the JSON file, from one run or several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from kvgrove.bench.attention import LABELS
from kvgrove.bench.report import Row

_GREEN, _GREY, _INK, _FAINT = "#2da44e", "#c4cbd3", "#1f2328", "#59636e"
_MARKERS = {"xqa": "D", "plain": "o", "wrapper": "x"}  # contenders that run only when asked for
_ROW_INCHES = 0.42


def plot_times(rows: Sequence[Row], title: str) -> Figure:
    """Bars for each batch in order, as shares of its baseline's time."""
    figure, axes = _canvas(5.2, _ROW_INCHES * len(rows), title)
    places = np.arange(len(rows))
    baseline = np.array([row[f"{row['baseline']}_us"] for row in rows])

    def shares(name: str) -> Any:
        return np.array([row.get(f"{name}_us") for row in rows], float) / baseline

    shown = [
        axes.barh(places - 0.19, shares("kvgrove"), 0.36, color=_GREEN, label="kvgrove"),
        axes.barh(places + 0.19, 1, 0.36, color=_GREY, label=_baselines(rows)),
        axes.vlines(shares("floor"), places - 0.44, places + 0.44, _INK, label="floor"),
    ]
    reach = np.maximum(shares("kvgrove"), shares("floor"))
    widest = max(reach.max(), 1)
    for name, marker in _MARKERS.items():
        if np.isfinite(extra := shares(name)).any():
            shown.append(axes.scatter(extra, places, 14, _INK, marker=marker, label=LABELS[name]))
            widest = max(widest, np.nanmax(extra))

    for place, (row, end, other) in enumerate(zip(rows, reach, baseline, strict=True)):
        _write(axes, f"{row['kvgrove_us']:,.1f} µs", (end, place - 0.19), 4)
        _write(axes, f"{other:,.1f} µs", (1, place + 0.19), 4, color=_FAINT)
        _write(axes, row["batch"], (0, place - 0.19), -6, size=9)
        _write(axes, f"{_distinct(row):.0%} distinct", (0, place + 0.21), -6, color=_FAINT)
        _write(axes, f"{row['speedup']:.2f}x", (1.2 * widest, place), 4, size=10, weight="bold")
    _write(axes, "speed-up", (1.2 * widest, -0.75), 4, color=_FAINT)
    axes.set(xlim=(0, 1.2 * widest), ylim=(len(rows) - 0.4, -0.6), yticks=[])
    axes.set_xlabel(f"time, as a share of {_baselines(rows)}'s: shorter is faster", fontsize=9)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    compact = {"fontsize": 9, "handlelength": 1.2, "columnspacing": 1.2}
    axes.legend(handles=shown, loc=(0, 1), ncols=len(shown), frameon=False, **compact)
    return figure


def plot_speedups(rows: Sequence[Row], title: str) -> Figure:
    """A dot for each of many batches: its speed-up against how little of it is shared."""
    figure, axes = _canvas(6, 3.4, title)
    distinct, speedups = [_distinct(row) for row in rows], [row["speedup"] for row in rows]
    axes.axhline(1, color=_INK, linewidth=0.8)
    axes.scatter(distinct, speedups, 14, _GREEN, alpha=0.7, linewidths=0)
    axes.set_xscale("log")
    axes.set_yscale("log", base=2)
    axes.set_xlim(min(0.1, *distinct) / 1.1, 1.1)
    axes.set_ylim(min(0.5, min(speedups) / 1.1), max(2, 1.1 * max(speedups)))
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("distinct tokens, as a share of those attended to", fontsize=9)
    axes.set_ylabel(f"speed-up over {_baselines(rows)}", fontsize=9)
    return figure


def _canvas(width: float, height: float, title: str) -> tuple[Figure, Axes]:
    """Axes of so many inches on opaque white, which a dark page leaves legible."""
    figure = Figure(figsize=(width, height), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_title(title, loc="left", pad=24, fontsize=10, color=_INK, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    return figure, axes


def _write(axes: Axes, text: str, at: tuple[float, float], gap: int, **style: Any) -> None:
    """Plain text that starts `gap` points to the right of a place, or ends to the left of it."""
    layout = {"ha": "left" if gap > 0 else "right", "va": "center", "size": 8, "color": _INK}
    style = layout | style | {"parse_math": False}
    axes.annotate(text, at, (gap, 0), textcoords="offset points", annotation_clip=False, **style)


def _distinct(row: Row) -> float:
    return float(row["distinct_tokens"] / row["attended_tokens"])


def _baselines(rows: Sequence[Row]) -> str:
    return " or ".join(sorted({LABELS[row["baseline"]] for row in rows}))
