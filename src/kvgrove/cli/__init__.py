"""The `kvgrove` command. Commands import torch only once they run, so that `--help` is instant."""

import sys
from collections.abc import Sequence

import typer

from kvgrove.cli import bench_cache, bench_rope
from kvgrove.cli.attention import bench_attention
from kvgrove.cli.bench_generate import bench_generate
from kvgrove.cli.bench_runs import bench_llm, bench_vllm
from kvgrove.cli.bench_score import bench_score
from kvgrove.cli.bench_train import bench_train
from kvgrove.cli.cost_model import bench_cost_model
from kvgrove.cli.evaluate import PASS_ARGUMENTS, evaluate
from kvgrove.cli.explain import explain
from kvgrove.cli.generate import generate
from kvgrove.cli.info import info
from kvgrove.cli.number_lists import NumberListCommand
from kvgrove.cli.pool import pool
from kvgrove.cli.replay import replay
from kvgrove.cli.score import score
from kvgrove.cli.terminal import say

app = typer.Typer(
    help="A paged KV cache, and attention that reads shared prefixes once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
bench = typer.Typer(help="Time kvgrove beside its peers.", no_args_is_help=True)
app.add_typer(bench, name="bench")
app.command()(generate)
app.command()(score)
app.command("eval", context_settings=PASS_ARGUMENTS)(evaluate)
app.command("explain")(explain)
app.command()(info)
bench.command("attention")(bench_attention)
bench.command("cost-model")(bench_cost_model)
bench.command("generate")(bench_generate)
bench.command("llm")(bench_llm)
bench.command("score")(bench_score)
bench.command("train")(bench_train)
bench.command("vllm")(bench_vllm)
bench.command(cls=NumberListCommand)(pool)
app.command(cls=NumberListCommand)(replay)
bench.command(cls=NumberListCommand)(bench_cache.gather)
bench.command(cls=NumberListCommand)(bench_cache.append)
bench.command()(bench_cache.cache)
bench.command(cls=NumberListCommand)(bench_rope.mrope)
bench.command(cls=NumberListCommand)(bench_rope.rope_and_cache)


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command. Bad input ends in one line that names the cause, not in a traceback."""
    try:
        app(args=argv, prog_name="kvgrove")
    except (ValueError, OSError) as error:
        say(f"error: {error}", stderr=True)
        sys.exit(1)
