import io
import json
import re
import resource
import sys
from unittest.mock import Mock

import pytest

import kvgrove as kg
from kvgrove.bench.generate import Workload, busy_times, idle_share, time_generate_batch
from kvgrove.cli.prompt_files import Job, read_jobs, results_file
from kvgrove.engine.outputs import RequestOutput
from kvgrove.engine.planning import Planning
from kvgrove.engine.runner import Runner
from kvgrove.engine.text import Transcript

TOY = ("--prompts", 2, "--prompt-tokens", 130, "-n", 3, "--new-tokens", 6, "--layers", 1)
TOY += ("--hidden-size", 512, "--vocab-size", 256)


@pytest.fixture
def generate(kvgrove_command, folder):
    return lambda *args: kvgrove_command("generate", "--model", folder, "--device", "cpu", *args)


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("as_json", [False, True])
def test_files_read_alike_however_they_were_saved(tmp_path, encoding, as_json):
    prompts = ["Grüße, 世界", "{a} \u2028 b"]
    lines = [json.dumps({"prompt": p}, ensure_ascii=False) if as_json else p for p in prompts]
    (path := tmp_path / "in.txt").write_bytes("\r\n \r\n".join(["", *lines, ""]).encode(encoding))
    assert [job.record["prompt"] for job in read_jobs(path, kg.SamplingParams())] == prompts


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
        ({"prompt": 7}, "prompt must be a str"),
        ({"question": "x"}, "exactly one of"),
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


def test_no_file_is_overwritten_unasked(generate, tmp_path):
    path = write_lines(tmp_path / "old.jsonl", {"prompt": "precious"})
    assert "pass --overwrite" in generate("x", "--output", path).err
    assert "the prompts" in generate("--input", path, "--output", path, "--overwrite").err
    assert read_lines(path) == [{"prompt": "precious"}]
    (link := tmp_path / "link").symlink_to(tmp_path / "absent")
    assert "pass --overwrite" in generate("x", "--output", link).err
    assert generate("x", "--max-tokens", 1, "--output", path, "--overwrite").code == 0
    assert [line["input"] for line in read_lines(path)] == [{"prompt": "x"}]


def test_finished_results_outlive_ctrl_c(generate, tmp_path, monkeypatch):
    records = [{"prompt": "x", "max_tokens": count, "ignore_eos": True} for count in (50, 2)]
    source, target = write_lines(tmp_path / "in.jsonl", *records), tmp_path / "out.jsonl"
    launch, on_disk = Runner.launch, []

    def interrupted(self, work):
        if work.samples[0].num_drawn == 10:
            on_disk.extend(read_lines(target))
            raise KeyboardInterrupt
        return launch(self, work)

    monkeypatch.setattr(Runner, "launch", interrupted)
    assert generate("--input", source, "--output", target).code == 130
    assert [line["index"] for line in on_disk] == [1]
    assert read_lines(target) == on_disk


def test_ctrl_c_in_a_compiled_call_is_still_ctrl_c(generate, monkeypatch):
    def as_numba_reports_it(self, work):
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()

    monkeypatch.setattr(Runner, "launch", as_numba_reports_it)
    assert generate("x").code == 130


def test_a_full_disk_leaves_only_whole_lines(tmp_path):
    target, jobs = tmp_path / "out.jsonl", [Job("", {"prompt": "x" * 100}, kg.SamplingParams())]
    result, limits = RequestOutput(0, None, [], [], 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    with results_file(target, jobs, overwrite=False) as write:
        write(result)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
        try:
            with pytest.raises(OSError, match=r"cannot write .*out\.jsonl: File too large"):
                write(result)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(read_lines(target)) == 1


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


@pytest.mark.parametrize(
    ("place", "samples"), [("cpu", 3), pytest.param("cuda", 192, marks=pytest.mark.gpu)]
)
def test_the_benchmark_reports_every_contender(kvgrove_command, tmp_path, place, samples):
    """A GPU shares only once it has more rows than multiprocessors to read them."""
    path = tmp_path / "figures.json"
    options = ("-n", samples, "--device", place, "--json", path)
    outcome = kvgrove_command("bench", "generate", *TOY, *options)
    assert outcome.code == 0, outcome.err
    figures = json.loads(path.read_text())["results"]
    ours, unshared = figures["kvgrove"], figures["unshared"]
    assert ours["tokens_per_second"] * ours["seconds"] == pytest.approx(2 * samples * 6)
    assert ours["reads_saved"] > 0.5
    assert unshared["reads_saved"] == 0
    assert f"generate_batch: {figures['speedup_over_transformers']:.2f}x" in outcome.out
    assert 0 < figures["idle_share"] < 1


def test_the_benchmark_times_no_wrong_engine(kvgrove_command, monkeypatch):
    fresh = Planning.fresh

    def forgetful(self, batch, stats=None):
        if stats is not None:
            batch.seq_lens[:] = 1
        return fresh(self, batch, stats)

    monkeypatch.setattr(Planning, "fresh", forgetful)
    outcome = kvgrove_command("bench", "generate", *TOY, "--device", "cpu", "--peer", "none")
    assert "kvgrove is wrong, so it was not timed" in outcome.err


def test_the_benchmark_names_what_generate_batch_lacks(llama, monkeypatch):
    monkeypatch.setattr(type(llama), "generate_batch", Mock(side_effect=MemoryError))
    monkeypatch.setitem(sys.modules, "psutil", None)
    with pytest.raises(ValueError, match="pip install psutil"):
        time_generate_batch(llama, Workload(1, 4, 1, 2), seed=0)


def test_a_kernel_is_not_charged_for_waiting_on_an_earlier_one():
    activity = [("merge", 1, 6), ("attend", 0, 5), ("copy", 2, 3), ("merge", 8, 10)]
    assert busy_times(activity) == {"attend": 5, "merge": 3, "copy": 0}


def test_idle_time_is_what_no_kernel_covers():
    assert idle_share([("b", 1, 2), ("a", 0, 5), ("c", 4, 6), ("d", 8, 10)]) == 0.2
