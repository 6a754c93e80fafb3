import json

import pytest

from kvgrove.workloads.traces import BlockNamer, Request, read_trace
from tests.workloads.sample_traces import MOONCAKE, as_lines, write_mooncake, write_ragpulse


def test_mooncake_is_read_in_time_order(tmp_path):
    requests = read_trace(write_mooncake(tmp_path))
    facts = [(r.timestamp, r.prompt_tokens, r.output_tokens) for r in requests]
    assert facts == [(0, 600, 3), (5, 1100, 7), (9, 1536, 0)]
    assert [tokens for _, tokens in requests[1].chunks] == [512, 512, 76]
    assert read_trace(tmp_path) == requests


def test_ragpulse_chunks_are_chained_in_prompt_order(tmp_path):
    requests = read_trace(write_ragpulse(tmp_path))
    assert [request.timestamp for request in requests] == [20, 100]
    assert [tokens for _, tokens in requests[1].chunks] == [20, 20, 10, 3, 4, 5]
    assert read_trace(tmp_path) == requests


@pytest.mark.parametrize("write", [write_mooncake, write_ragpulse])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \t\n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.replace(', "hash', '.0, "hash').encode(),
    ],
    ids=["bom", "utf-16", "crlf", "cr", "blank lines", "no last newline", "whole floats"],
)
def test_untidy_files_read_as_clean_ones(tmp_path, write, save):
    trace = write(tmp_path)
    clean = read_trace(trace)
    for path in tmp_path.iterdir():
        path.write_bytes(save(path.read_text()))
    assert read_trace(trace) == clean


def changed(**fields):
    return json.dumps(MOONCAKE[0] | fields)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"timestamp": 1,', "not JSON"),
        ("[1]", "expected a JSON object"),
        ("{}", "'hash_ids' is missing"),
        (changed(hash_ids=[1, "2", 3]), "'hash_ids' must be a list of whole numbers"),
        (changed(hash_ids=[1]), "an 'input_length' of 1100 needs 3 'hash_ids'"),
        (changed(input_length=-1), "'input_length' must be a whole number"),
        (changed(input_length=10**30), "an 'input_length' of"),
        (changed(output_length=True), "'output_length' must be a whole number"),
        (changed(timestamp="noon"), "'timestamp' must be a number"),
        (changed(timestamp=10**400), "'timestamp' must be a number"),
        (changed(timestamp=float("nan")), "'timestamp' must be a number"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_by_file_and_number(tmp_path, line, problem):
    path = tmp_path / "bad.jsonl"
    path.write_text(as_lines(MOONCAKE[:1]) + "\n" + line)
    with pytest.raises(ValueError, match=f"bad.jsonl, line 3: {problem}"):
        read_trace(path)


def test_ragpulse_needs_its_chunks(tmp_path):
    trace = write_ragpulse(tmp_path, passages=[3])
    with pytest.raises(ValueError, match="line 1: passages_ids chunk 3 is not in 2_passages"):
        read_trace(trace)
    (tmp_path / "3_history.jsonl").unlink()
    with pytest.raises(ValueError, match=r"needs 3_history\.jsonl beside it"):
        read_trace(trace)


@pytest.mark.parametrize(
    ("content", "problem"), [(b"\n\n", "holds no requests"), (b"{}\xff\xff", "not UTF-8")]
)
def test_a_file_that_is_no_trace(tmp_path, content, problem):
    (tmp_path / "odd.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=f"odd.jsonl.* {problem}"):
        read_trace(tmp_path)


def test_a_folder_must_hold_one_trace(tmp_path):
    with pytest.raises(ValueError, match="found none"):
        read_trace(tmp_path)
    for name in ("a.jsonl", "b.jsonl"):
        write_mooncake(tmp_path, name)
    with pytest.raises(ValueError, match=r"found a\.jsonl, b\.jsonl"):
        read_trace(tmp_path)


def test_blocks_share_a_number_only_if_all_before_them_is_equal():
    a, b, c = (("text", 1), 6), (("text", 2), 6), (("text", 3), 3)
    namer = BlockNamer(4)
    named = [namer(Request(0, chunks, 0)) for chunks in ((a, b), (a, c), (c, b), (a, b, c), ())]
    assert named == [[0, 1, 2], [0, 3], [4, 5], [0, 1, 2], []]
    assert namer.num_blocks == 6


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
@pytest.mark.parametrize(
    "bad", [b"\xff", b"9" * 5000, b"[" * 100_000], ids=["bytes", "digits", "nesting"]
)
def test_a_line_that_cannot_be_read_at_all_is_named_too(tmp_path, bom, bad):
    good = b'{"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [0]}'
    (tmp_path / "trace.jsonl").write_bytes(bom + good + b"\r\n\r\n" + bad)
    with pytest.raises(ValueError, match=r"trace\.jsonl, line 3: "):
        read_trace(tmp_path)
