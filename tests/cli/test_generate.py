import io
import json
import math
import os
import re
import signal
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import kvgrove as kg
from kvgrove.cli.prompt_files.outputs import OutputFile
from kvgrove.engine.config import EngineConfig
from kvgrove.engine.llm import LLM
from kvgrove.engine.runner import Runner
from kvgrove.engine.text import Transcript
from tests.workloads.sample_traces import as_lines

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def generate(kvgrove_command, folder):
    return lambda *args: kvgrove_command("generate", "--model", folder, "--device", "cpu", *args)


def write_lines(path, *records):
    path.write_text(as_lines(records))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_samples_and_the_summary_are_printed(generate):
    outcome = generate("-n", 3, "--max-tokens", 4, "--seed", 0, "x" * 200, "x" * 200)
    assert outcome.code == 0
    assert len(re.findall(r"^  \d: ", outcome.out, re.MULTILINE)) == 6
    summary = r"24 tokens in .* tokens a second. Cache hit rate: 48%. KV reads saved: [5-9]\d%.\n$"
    assert re.search(summary, outcome.out)


def test_text_is_never_obeyed(generate, monkeypatch):
    monkeypatch.setattr(Transcript, "text", lambda self, tokens: "[red]a\x1b]0;b\x07\rc\nd")
    out = generate("--max-tokens", 1, "[/bold]\x1b[2J").out
    assert "Prompt 0: [/bold]\\x1b[2J\n  0: [red]a\\x1b]0;b\\x07\\rc\n     d" in out


def test_text_that_the_terminal_cannot_encode_is_spelled_out(generate, monkeypatch):
    monkeypatch.setattr("sys.stdout", screen := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert generate("--max-tokens", 1, "世").code == 0
    assert b"Prompt 0: \\u4e16" in screen.buffer.getvalue()


@pytest.mark.parametrize("raw", [True, False])
def test_a_file_gives_what_the_library_gives(generate, folder, tmp_path, raw):
    chat = [{"role": "user", "content": "Hi"}]
    records = [{"prompt": "Hi", "id": "a"}, {"messages": chat}, {"prompt_token_ids": [1], "n": 2}]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    flags = ["--temperature", 0, "--max-tokens", 5, "--logprobs", 1] + ["--raw"] * raw
    assert generate("--input", source, "--output", target, *flags).code == 0

    lines = sorted(read_lines(target), key=lambda line: line["index"])
    params = kg.SamplingParams(temperature=0, max_tokens=5)
    expected = kg.LLM(folder, device="cpu").generate(["Hi" if raw else chat, chat, [1]], params)
    assert [line["input"] for line in lines] == records
    assert [len(line["outputs"]) for line in lines] == [1, 1, 2]
    for line, result in zip(lines, expected, strict=True):
        got, right = line["outputs"][0], result.outputs[0]
        assert (got["text"], got["token_ids"]) == (right.text, right.token_ids)
        assert got["logprobs"][0][str(right.token_ids[0])]["rank"] == 1


def test_each_option_reaches_the_engine(generate, monkeypatch):
    seen = []
    monkeypatch.setattr(LLM, "generate", lambda self, prompts, params, **_: seen.extend(params))
    monkeypatch.setattr("kvgrove.engine.front.EngineConfig", config := Mock(wraps=EngineConfig))
    flags = """--min-p 0.1 --min-tokens 2 --ignore-eos --repetition-penalty 1.2 --presence-penalty
        -0.5 --frequency-penalty 0.3 --logit-bias 5=-inf --logit-bias 6=1.5 --allowed-token-ids 6,7
        --bad-word oak --bad-word elm --prompt-logprobs 1 --regex a+ --kv-cache-dtype fp8"""
    assert generate("x", *flags.split()).code == 0
    assert "fp8" in [*config.call_args.args, *config.call_args.kwargs.values()]
    assert seen[0] == kg.SamplingParams(
        max_tokens=128,
        min_p=0.1,
        min_tokens=2,
        ignore_eos=True,
        repetition_penalty=1.2,
        presence_penalty=-0.5,
        frequency_penalty=0.3,
        logit_bias={5: -math.inf, 6: 1.5},
        allowed_token_ids=[6, 7],
        bad_words=["oak", "elm"],
        prompt_logprobs=1,
        structured_outputs=kg.StructuredOutputsParams(regex="a+"),
    )


def test_logprobs_of_the_sample_and_the_prompt_are_written(generate):
    flags = """--raw --max-tokens 2 --allowed-token-ids 7 --logprobs 2 --prompt-logprobs 0
        --logprobs-mode processed_logprobs --output -"""
    line = json.loads(generate("abc", *flags.split()).out, parse_constant=pytest.fail)
    assert line["outputs"][0]["token_logprobs"] == [0, 0]
    first, *others = line["prompt_logprobs"]
    assert first is None
    assert [entry["decoded_token"] for each in others for entry in each.values()] == ["b", "c"]


@pytest.mark.parametrize(
    ("flag", "value", "text"),
    [("--json-schema", '{"const": "é"}', '"é"'), ("--grammar", 'root ::= "oak"', "oak")],
)
def test_a_constraint_is_typed_or_in_a_file(generate, tmp_path, flag, value, text):
    (path := tmp_path / "rules").write_text(value, "utf-8-sig")
    for given in (value, path):
        outcome = generate("x", flag, given, "--output", "-")
        assert json.loads(outcome.out)["outputs"][0]["text"] == text
    outcome = generate("x", flag, path, "--output", path, "--overwrite")
    assert "which this command reads" in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--regex a --choice b", "give only one of --regex and --choice"),
        ("--json-schema {a}", "--json-schema is not JSON"),
        ("--grammar absent.gbnf", "--grammar: cannot read the file 'absent.gbnf'"),
        ("--logit-bias oak", "--logit-bias must be like"),
        ("--allowed-token-ids oak", "--allowed-token-ids must be like"),
        ("--length-penalty 2", "--length-penalty needs --beam-width"),
        ("--beam-width 2 --temperature 1 --stop a", "beam search cannot go with temperature, stop"),
        ("--beam-width 2 --json-object", "beam search cannot go with structured_outputs"),
        ("--beam-width 2 --logprobs-mode processed_logprobs", "beam search cannot go with logpr"),
        ("--beam-width 2 --logprobs 5", "logprobs must be at most 4"),
    ],
)
def test_a_bad_option_is_named_before_the_model_is_loaded(kvgrove_command, flags, message):
    outcome = kvgrove_command("generate", "--model", "./absent", "x", *flags.split())
    assert outcome.err.startswith(f"error: {message}")


def test_beams_are_written_as_samples_are(generate, folder, tmp_path):
    records = [{"prompt": "Hi"}, {"prompt": "Hi", "max_tokens": 1, "n": 1}]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    flags = "--raw --beam-width 3 --length-penalty 0.5 --max-tokens 3 --logprobs 1 --resume"
    command = ("--input", source, "--output", target, *flags.split())
    assert generate(*command).code == 0
    assert "2 of 2 prompts are done" in generate(*command).err

    llm, (short, line) = kg.LLM(folder, device="cpu"), read_lines(target)  # as they finish
    (found,) = llm.beam_search("Hi", kg.BeamSearchParams(3, 3, length_penalty=0.5))
    for got, right in zip(line["outputs"], found.sequences, strict=True):
        assert (got["token_ids"], got["text"]) == (right.tokens[2:], right.text[2:])
        assert got["cumulative_logprob"] == pytest.approx(right.cum_logprob)
        assert sum(got["token_logprobs"]) == pytest.approx(right.cum_logprob)
    assert [len(each["token_ids"]) for each in short["outputs"]] == [1]


def test_no_search_starts_before_every_row_is_checked(generate, tmp_path):
    records = [{"prompt": "x"}, {"prompt": "x", "num_beams": 2}]
    source = write_lines(tmp_path / "in.jsonl", *records, {"prompt": "x" * 300, "num_beams": 3})
    outcome = generate("--input", source, "--output", "-")
    assert re.search("line 3: .*no room", outcome.err)
    assert not outcome.out


def test_null_leaves_the_commands_setting(generate, tmp_path):
    blank = dict.fromkeys(["messages", "prompt_token_ids", "temperature", "max_tokens"])
    source = write_lines(tmp_path / "in.jsonl", {"prompt": "Hi", **blank})
    out = generate("--input", source, "--max-tokens", 3, "--seed", 0).out
    assert re.match(r"Prompt 0: Hi\n.*\n3 tokens", out, re.DOTALL)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": ""}, "it is empty"),
        ({"prompt": "x" * 300}, "no room"),
        ({"prompt": "x", "top_p": 2}, "top_p must"),
        ({"messages": ["x"]}, "messages must"),
        ({"messages": [{"role": None, "content": "x"}]}, "messages must"),
    ],
)
def test_a_bad_line_is_named_and_the_output_is_untouched(generate, tmp_path, record, message):
    source = write_lines(tmp_path / "in.jsonl", {"prompt": "fine"}, record)
    (target := tmp_path / "out.jsonl").write_text("precious")
    outcome = generate("--input", source, "--output", target, "--overwrite")
    assert outcome.code == 1
    assert re.search(f"in.jsonl, line 2: .*{message}", outcome.err)
    assert target.read_text() == "precious"


def test_ctrl_c_in_a_compiled_call_is_still_ctrl_c(generate, monkeypatch):
    def as_numba_reports_it(self, work):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr(Runner, "forward", as_numba_reports_it)
    assert generate("x").code == 130


def test_a_missing_extra_is_named(generate, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install ".[models]"' in generate("x").err


def test_a_missing_model_has_a_status_of_its_own(kvgrove_command, tmp_path):
    outcome = kvgrove_command("generate", "--model", tmp_path / "absent", "x")
    assert outcome.code == 3
    assert "cannot get the model" in outcome.err


def test_so_has_a_tokenizer_whose_download_fails(generate, monkeypatch):
    def cut_off(*_, **__):
        raise OSError("the connection was lost")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", cut_off)
    outcome = generate("x")
    assert outcome.code == 3
    assert re.search("cannot get the tokenizer .* connection was lost", outcome.err)


def test_no_file_is_overwritten_unasked(generate, tmp_path):
    path = write_lines(tmp_path / "old.jsonl", {"prompt": "precious"})
    assert "exists: pass --resume" in generate("x", "--output", path).err
    assert "cannot go with" in generate("x", "--output", path, "--resume", "--overwrite").err
    assert read_lines(path) == [{"prompt": "precious"}]
    (link := tmp_path / "link").symlink_to(tmp_path / "absent")
    assert "exists" in generate("x", "--output", link).err
    assert generate("x", "--max-tokens", 1, "--output", path, "--overwrite").code == 0
    assert [line["input"] for line in read_lines(path)] == [{"prompt": "x"}]


def test_nothing_that_it_reads_is_overwritten(generate, folder, tmp_path):
    (image := tmp_path / "a tree.png").write_text("pixels")
    part = {"type": "image_url", "image_url": {"url": image.as_uri()}}
    source = write_lines(tmp_path / "in.jsonl", {"messages": [{"role": "user", "content": [part]}]})
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    model = [folder / name for name in ("config.json", "tokenizer.json", "model.safetensors")]
    for target in (source, tmp_path / "soft", tmp_path / "hard", image, *model):
        for flag in ("--overwrite", "--resume"):
            outcome = generate("--input", source, "--output", target, flag)
            assert "which this command reads" in outcome.err, target


def test_standard_input_and_output(generate, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'{"question": "Hi"}')))
    flags = ("--prompt-field", "question", "--max-tokens", 1)
    outcome = generate("--input", "-", "--output", "-", *flags)
    assert json.loads(outcome.out)["input"] == {"question": "Hi"}
    assert "1 tokens in" in outcome.err
    assert not list(tmp_path.iterdir())


def test_a_batch_file_is_answered_by_the_commands_model(generate, tmp_path):
    body = {"model": "gpt", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    source = write_lines(tmp_path / "in.jsonl", {"custom_id": "a", "body": body})
    outcome = generate("--input", source, "--output", "-")
    assert json.loads(outcome.out)["input"]["custom_id"] == "a"
    assert re.search("model is gpt; .* answers.\n1 tokens", outcome.err)


def test_a_rows_system_and_tools_reach_the_template(generate, tmp_path, monkeypatch):
    template = "{{ tools[0].name }}/{{ mood }}/{% for m in messages %}{{ m.content }}/{% endfor %}"
    row = {"prompt": "Hi", "system": "Be brief", "tools": [{"name": "saw"}]}
    row |= {"chat_template": template, "chat_template_kwargs": {"mood": "calm"}}
    seen = []
    monkeypatch.setattr(OutputFile, "write", lambda self, job, result: seen.append(result))
    source = write_lines(tmp_path / "in.jsonl", row)
    generate("--input", source, "--output", "-", "--max-tokens", 1)
    assert [result.prompt for result in seen] == ["saw/calm/Be brief/Hi/"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_lines(generate, tmp_path, monkeypatch, number):
    records = [{"prompt": "x", "max_tokens": count, "ignore_eos": True} for count in (8, 2, 8)]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    command = ("--input", source, "--seed", 5, "-n", 2, "--output")
    forward, on_disk = Runner.forward, []

    def interrupted(self, work):
        if work.samples[0].num_drawn == 5:
            on_disk.extend(read_lines(target))
            os.kill(os.getpid(), number)
        return forward(self, work)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "forward", interrupted)
        usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it
        outcome = generate(*command, target)
        signal.signal(signal.SIGINT, usual)
    assert outcome.code == 128 + number
    assert re.search("1 of 3 prompts are done.*--resume", outcome.err)
    assert [line["index"] for line in on_disk] == [1]
    assert read_lines(target) == on_disk

    with target.open("a") as file:
        file.write('{"index": 0, "inp')
    assert generate(*command, target, "--resume").code == 0
    assert generate(*command, tmp_path / "unbroken.jsonl", "--resume").code == 0
    lines = read_lines(target)
    assert lines == read_lines(tmp_path / "unbroken.jsonl")
    assert lines[1]["input"] == lines[2]["input"]
    assert lines[1]["outputs"] != lines[2]["outputs"]


def test_the_first_releases_output_resumes(generate, tmp_path):
    """It was written for all but the last prompt, with -n 2 --max-tokens 2 --logprobs 0."""
    (target := tmp_path / "out.jsonl").write_bytes(old := (RELEASED / "out.jsonl").read_bytes())
    flags = ("-n", 2, "--max-tokens", 2, "--output", target, "--resume")
    assert "3 of 4 prompts are done" in generate("--input", RELEASED / "in.jsonl", *flags).err
    assert target.read_bytes().startswith(old)
    assert sorted(line["index"] for line in read_lines(target)) == [0, 1, 2, 3]


def test_a_finished_run_resumes_without_its_model(kvgrove_command, tmp_path):
    line = {"index": 0, "input": {"prompt": "x"}, "outputs": [{}]}
    (target := tmp_path / "out.jsonl").write_text(as_lines([line]) + '{"ind')
    outcome = kvgrove_command(
        "generate", "--model", tmp_path / "absent", "x", "--output", target, "--resume"
    )
    assert (outcome.code, read_lines(target)) == (0, [line])


def test_a_resumed_run_names_a_bad_row_by_its_own_line(generate, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", {"prompt": "x"}, {"prompt": ""})
    line = {"index": 0, "input": {"prompt": "x"}, "outputs": [{}]}
    target = write_lines(tmp_path / "out.jsonl", line)
    assert "line 2: it is empty" in generate("--input", source, "--output", target, "--resume").err
