"""`kvgrove eval`."""

import argparse
import sys
from importlib import import_module

import typer

from kvgrove.cli.runs import exit_if_no_model
from kvgrove.runtime.extras import require

PASS_ARGUMENTS = {"allow_extra_args": True, "ignore_unknown_options": True}

_OTHER_COMMANDS = ("ls", "validate")


def evaluate(context: typer.Context) -> None:
    """Run lm-eval, with kvgrove as its default model. The arguments are lm-eval's: -h lists them.

    For example: kvgrove eval --model_args pretrained=Qwen/Qwen3-8B --tasks hellaswag
    """
    require("lm_eval", "eval")
    from lm_eval.__main__ import cli_evaluate

    import_module("kvgrove.integrations.lm_eval")
    usual, sys.argv = sys.argv, ["lm-eval", *_with_default_model(context.args or ["-h"])]
    try:
        with exit_if_no_model():
            cli_evaluate()
    finally:
        sys.argv = usual


def _with_default_model(args: list[str]) -> list[str]:
    """A later --model overrides this one. One in a --config file would not, so it is looked for."""
    from lm_eval.config.evaluate_config import EvaluatorConfig

    if args[0] in _OTHER_COMMANDS:
        return args
    args = args[1:] if args[0] == "run" else args
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", "-C", nargs="?")
    path = finder.parse_known_args(args)[0].config
    is_chosen = path and "model" in EvaluatorConfig.load_yaml_config(path)
    return ["run", *([] if is_chosen else ["--model", "kvgrove"]), *args]
