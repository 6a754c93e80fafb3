import csv
import json

import pytest

from tests.workloads.sample_traces import write_mooncake, write_ragpulse


def test_a_table_and_files(kvgrove_command, tmp_path):
    trace = write_mooncake(tmp_path, "[red]$x_$.jsonl")
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "csv", "svg")}
    outputs = ["--json", files["json"], "--csv", files["csv"], "--plot", files["svg"]]
    done = kvgrove_command("replay", "--capacity", 8, 2, trace, *outputs)

    assert done.code == 0
    assert f"{trace}: 3 requests, 3,236 prompt tokens" in done.out
    table = [line.split() for line in done.out.splitlines()]
    assert ["2", "1,024", "31.64%", "31.64%", "31.64%"] in table
    assert ["8", "4,096", "47.47%", "47.47%", "47.47%"] in table
    assert "cut to fit 2 blocks: 2" in done.err
    rates = [1024 / 3236, 1536 / 3236]
    assert [row["lru"] for row in json.loads(files["json"].read_text())["hit_rates"]] == rates
    rows = csv.DictReader(files["csv"].read_text().splitlines())
    assert [float(row["learned"]) for row in rows] == rates
    assert trace.name in files["svg"].read_text()


@pytest.mark.parametrize(("options", "size"), [([], 16), (["--block-size", 4], 4)])
def test_ragpulse_with_the_default_sweep(kvgrove_command, tmp_path, options, size):
    write_ragpulse(tmp_path)
    done = kvgrove_command("replay", tmp_path, *options)
    assert f"distinct blocks of {size}" in done.out
    assert done.out.count(f"{20 // size * size / 104:.2%}") >= 6


def test_capacities_in_every_spelling(kvgrove_command, tmp_path):
    done = kvgrove_command("replay", write_mooncake(tmp_path), "--capacity=3", 4, "--capacity", 5)
    assert all(tokens in done.out for tokens in ("1,536", "2,048", "2,560"))


def test_bad_input_ends_in_a_message(kvgrove_command, tmp_path):
    trace = write_mooncake(tmp_path)
    original = trace.read_text()
    (tmp_path / "bad.txt").write_text(original + "oops")
    for args, message in [
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "bad.txt"], "bad.txt, line 4"),
        ([trace, "--capacity", 4, -4], "--capacity"),
        ([trace, "--plot", tmp_path / "plot.doc"], "must end in"),
        ([trace, "--json", trace], "overwrite"),
        ([tmp_path, "--json", trace], "overwrite"),
    ]:
        done = kvgrove_command("replay", *args)
        assert (done.code != 0, done.out, message in done.err) == (True, "", True), args
    assert trace.read_text() == original


@pytest.mark.parametrize("command", [["replay"], ["bench", "attention", "--trace"]])
@pytest.mark.parametrize("option", ["--json", "--csv", "--plot"])
def test_a_traces_tables_are_spared(kvgrove_command, tmp_path, command, option):
    trace, table = write_ragpulse(tmp_path), tmp_path / "2_passages.jsonl"
    original = table.read_text()
    (link := tmp_path / "link.svg").symlink_to(table)
    for target in (table, link):
        done = kvgrove_command(*command, trace, option, target)
        assert (done.code, table.read_text()) == (1, original)
    assert f"would overwrite the trace ({table})" in done.err


def test_a_trace_too_long_to_replay_is_refused(kvgrove_command, tmp_path):
    trace = write_ragpulse(tmp_path)
    (tmp_path / "3_history.jsonl").write_text('{"history_id": 1, "token_length": 1e15}')
    assert "over the limit of 268,435,456 blocks" in kvgrove_command("replay", trace).err
