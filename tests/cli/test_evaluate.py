"""`kvgrove eval`, with the real lm-eval: `make test-eval`."""

import json
import sys
from functools import partialmethod

import pytest
from lm_eval.tasks import TaskManager

from tests.integrations.eval_tasks import write_tasks


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return write_tasks(tmp_path_factory.mktemp("tasks"))


@pytest.fixture(autouse=True)
def _only_local_tasks(monkeypatch):
    """Listing lm-eval's own thousands takes longer than all of these tests."""
    only_local = partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", only_local)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # lm-eval would leave it set


@pytest.fixture
def evaluate(kvgrove_command, tasks, tmp_path):
    """Gives what lm-eval wrote."""

    def run(*args):
        outcome = kvgrove_command("eval", *args, "--include_path", tasks, "-o", tmp_path / "out")
        assert outcome.code == 0, outcome.err
        (path,) = (tmp_path / "out").rglob("results*.json")
        return json.loads(path.read_text())

    return run


def test_kvgrove_is_the_default_model(evaluate, folder):
    before = list(sys.argv)
    args = ("--model_args", f"pretrained={folder}", "--tasks", "quiz", "prose", "reply")
    found = evaluate(*args, "--apply_chat_template", "--batch_size", "auto")
    assert found["config"]["model"] == "kvgrove"
    assert found["results"].keys() == {"quiz", "prose", "reply"}
    assert found["results"]["prose"]["bits_per_byte,none"] > 8  # as the weights are random
    assert sys.argv == before


@pytest.mark.parametrize("how", [("--model", "dummy"), ("run", "-M", "dummy"), ("--model=dummy",)])
def test_another_model_can_be_chosen(evaluate, how):
    assert evaluate(*how, "--tasks", "quiz")["config"]["model"] == "dummy"


@pytest.mark.parametrize("model", ["dummy", None])
def test_a_config_file_may_choose_the_model(evaluate, folder, tmp_path, model):
    config = {"model": model} if model else {"model_args": {"pretrained": str(folder)}}
    (path := tmp_path / "run.yaml").write_text(json.dumps(config | {"tasks": ["quiz"]}))
    assert evaluate("--config", path)["config"]["model"] == (model or "kvgrove")


def test_lm_evals_other_commands_and_its_help_are_reached(kvgrove_command, tasks):
    assert "prose" in kvgrove_command("eval", "ls", "tasks", "--include_path", tasks).out
    assert "--num_fewshot" in kvgrove_command("eval", "-h").out
    assert "--num_fewshot" in kvgrove_command("eval").out


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ("pretrained={folder},parallelize=True", 1, "error: model_args cannot have parallelize"),
        ("pretrained={folder},block_size=big", 1, "error: model_args: block_size must be"),
        ("pretrained={folder}/missing", 3, "error: cannot get the model"),
    ],
)
def test_bad_model_args_end_in_one_line(kvgrove_command, folder, tasks, args, code, message):
    task = ("--include_path", tasks, "--tasks", "quiz")
    outcome = kvgrove_command("eval", "--model_args", args.format(folder=folder), *task)
    assert outcome.code == code
    assert outcome.err.splitlines()[-1].startswith(message)


def test_a_missing_lm_eval_is_named_with_its_install_command(kvgrove_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert 'pip install ".[eval]"' in kvgrove_command("eval", "--tasks", "quiz").err
