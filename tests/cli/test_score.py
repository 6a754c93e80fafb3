import json
import re

import pytest

import kvgrove as kg
from tests.cli.test_generate import read_lines, write_lines
from tests.tiny import END, byte_tokenizer

CHAT = [{"role": "user", "content": "Hi"}]
YES, NO = ([{"role": "assistant", "content": text}] for text in ("Yes", "No"))


@pytest.fixture
def run(kvgrove_command, folder):
    return lambda name, *args: kvgrove_command(name, "--model", folder, "--device", "cpu", *args)


def by_index(path):
    return sorted(read_lines(path), key=lambda line: line["index"])


def test_a_file_gives_what_the_library_gives(run, folder, tmp_path):
    records = [
        {"prompt": "Hi", "choices": [" a", [5, 6]], "top_p": 0.5, "id": 1},
        {"prompt": "Hi", "system": "Be brief", "chosen": YES, "rejected": CHAT + NO},
        {"prompt_token_ids": [1, 2], "completion": "b"},
    ]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    outcome = run("score", "--input", source, "--output", target, "--temperature", 0.5)
    assert "change no score: top_p." in outcome.err
    assert outcome.out.startswith("5 continuations of 14 tokens")

    prompts = [CHAT, [{"role": "system", "content": "Be brief"}, *CHAT], [1, 2]]
    continuations = [[" a", [5, 6]], [" Yes<end>", " No<end>"], ["b"]]
    expected = kg.LLM(folder, device="cpu").score(prompts, continuations, 0.5)
    assert [line["input"] for line in by_index(target)] == records
    for line, result in zip(by_index(target), expected, strict=True):
        for got, right in zip(line["outputs"], result.outputs, strict=True):
            assert (got["token_ids"], got["is_greedy"]) == (right.token_ids, right.is_greedy)
            assert got["token_logprobs"] == pytest.approx(right.token_logprobs)
            assert got["cumulative_logprob"] == pytest.approx(right.cumulative_logprob)


def test_messages_are_scored_after_the_whole_prompt_as_in_trl(run, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
        "{{ 'assistant\n' if add_generation_prompt }}"
    )
    record = {"prompt": CHAT, "completion": YES, "chat_template": template}
    outcome = run("score", "--input", write_lines(tmp_path / "in.jsonl", record), "--output", "-")
    (score,) = json.loads(outcome.out)["outputs"]
    assert score["token_ids"] == byte_tokenizer().encode("Yes<end>")


def test_samples_that_end_in_end_tokens_are_not_taken_for_padded(run, tmp_path):
    samples = [{"text": "", "token_ids": each} for each in ([1, 2, 3], [1, END, END])]
    line = {"index": 0, "input": {"prompt": "Hi"}, "outputs": samples}
    assert run("score", "--input", write_lines(tmp_path / "in.jsonl", line)).code == 0


def test_typed_text_is_scored_and_never_obeyed(run):
    out = run("score", "--raw", "[/bold]\x1b[2J", "[red]\x07", "b").out
    assert out.startswith("Prompt 0: [/bold]\\x1b[2J\n")
    assert re.search(r"0: +-\d+\.\d{3} over 6 tokens: \[red]\\x07\n  1: ", out)


def test_samples_score_as_they_were_drawn(run, tmp_path):
    samples = tmp_path / "samples.jsonl"
    flags = ("-n", 2, "--max-tokens", 4, "--logprobs", 0, "--seed", 0)
    run("generate", "Hi", "--output", samples, *flags)
    (drawn,), scored = read_lines(samples), run("score", "--input", samples, "--output", "-")
    for got, right in zip(json.loads(scored.out)["outputs"], drawn["outputs"], strict=True):
        assert got["token_logprobs"] == pytest.approx(right["token_logprobs"], abs=1e-4)

    drawn["outputs"][1]["text"] = "from another tokenizer"
    outcome = run("score", "--input", write_lines(samples, drawn))
    assert re.search("line 1, continuation 1: .*--continuation-field outputs.text", outcome.err)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "x", "choices": ["a", "b" * 300]}, "continuation 1: .*too many"),
        ({"prompt": [1], "completion": YES}, "continuation 0: messages need a chat template"),
        ({"prompt": "x", "completion": CHAT + YES}, "continuation 0: .*begin with the assistant"),
    ],
)
def test_a_bad_line_is_named_and_the_output_is_untouched(run, tmp_path, record, message):
    source = write_lines(tmp_path / "in.jsonl", {"prompt": "x", "completion": "y"}, record)
    (target := tmp_path / "out.jsonl").write_text("precious")
    outcome = run("score", "--input", source, "--output", target, "--overwrite")
    assert re.search(f"in.jsonl, line 2, {message}", outcome.err)
    assert target.read_text() == "precious"


def test_a_run_resumes_only_its_own_output(run, tmp_path):
    records = [{"prompt": text, "choices": ["a", "b"], "other": "c"} for text in "xy"]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    files = ("--input", source, "--output", target)
    assert run("score", *files).code == 0
    first = target.read_text().splitlines(keepends=True)[0]
    target.write_text(first + '{"index": 1, "in')

    assert "exists: pass --resume" in run("score", *files).err
    assert "which this command reads" in run("score", *files[:3], source, "--overwrite").err
    assert "a result of kvgrove score" in run("generate", *files, "--resume", "-n", 2).err
    outcome = run("score", *files, "--resume", "--continuation-field", "other")
    assert "other continuations" in outcome.err
    assert "1 of 2 prompts are done" in run("score", *files, "--resume").err
    assert target.read_text().startswith(first)
    assert [line["input"] for line in by_index(target)] == records

    write_lines(target, {"index": 0, "input": records[0], "outputs": [{}, {}]})
    assert "a result of kvgrove generate" in run("score", *files, "--resume").err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["x"], "one or more continuations"),
        (["x", "y", "--temperature", 0], "--temperature must be above 0"),
        (["x", "y", "--continuation-field", "a"], "needs --input"),
    ],
)
def test_a_bad_option_is_named(run, args, message):
    assert message in run("score", *args).err
