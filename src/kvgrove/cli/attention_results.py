"""What `kvgrove bench attention` prints."""

from collections.abc import Sequence
from statistics import geometric_mean, median

from kvgrove.bench.attention import LABELS, Result
from kvgrove.cli.terminal import console, say, show_table

_ROOMY_COLUMNS = 100  # a narrower terminal has no room for the host's time in the table
_LOSS = 0.95


def show_results(results: Sequence[Result]) -> None:
    """A table of each contender that ran on every batch, and what it comes to."""
    fields = {**LABELS, "plan": "planning", "call": "call"}
    columns = {
        label: [getattr(result, f"{name}_us") for result in results]
        for name, label in fields.items()
    }
    times = {label: column for label, column in columns.items() if None not in column}
    calls = times.get("call")
    if console().width < _ROOMY_COLUMNS:
        times.pop("call", None)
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
        rows.append(["geometric mean", "", "", *means, _speedup(results)])
    show_table(["batch", "rows", "distinct", *times, "speed-up"], rows)

    say(
        f"Checked against float64: relative error {max(r.relative_error for r in results):.1e}, "
        f"largest error {max(r.largest_error for r in results):.1e}."
    )
    if calls:
        say(f"The host's time for an eager call: median {median(calls):.1f}, most {max(calls):.1f}")
    if plans := [result.plan_call_us for result in results if result.plan_call_us]:
        say(f"The host's time to queue a plan: median {median(plans):.1f}, most {max(plans):.1f}")
    if xqa := times.get(LABELS["xqa"]):
        say(f"Speed-up over XQA: {geometric_mean(xqa) / geometric_mean(times['kvgrove']):.2f}x")
    baselines = " or ".join(sorted({LABELS[result.baseline] for result in results}))
    say(f"Speed-up over {baselines}: {_speedup(results)}")


def show_spread(results: Sequence[Result]) -> None:
    """What a mean over many batches hides."""
    shared = [result for result in results if 2 * result.distinct_tokens < result.attended_tokens]
    if shared:
        say(f"Where most blocks are shared ({len(shared)} of {len(results)}): {_speedup(shared)}")
    worst = min(results, key=lambda result: result.speedup)
    say(f"Worst: {worst.speedup:.2f}x, on {worst.batch}")
    say(f"Under {_LOSS}x: {sum(result.speedup < _LOSS for result in results)} of {len(results)}")


def _speedup(results: Sequence[Result]) -> str:
    return f"{geometric_mean(result.speedup for result in results):.2f}x"
