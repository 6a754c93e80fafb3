import csv
import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from statistics import geometric_mean
from types import SimpleNamespace

import pytest
import torch

import kvgrove as kg
from kvgrove.bench.attention import measure
from kvgrove.bench.peers import fa3, xqa
from kvgrove.bench.reference import exact_attention
from kvgrove.bench.workload import FP8
from kvgrove.workloads.batches import tree_batch
from kvgrove.workloads.random_batches import random_batches
from kvgrove.workloads.serving import serving_cases

SMALL = ("--q-heads", 4, "--kv-heads", 2, "--head-dim", 32, "--device", "cpu")


@pytest.fixture
def trace(tmp_path):
    """Two requests that share 512 tokens, in a file whose name is a formula and markup."""
    path = tmp_path / "=[red]$x^$\x1b.jsonl"
    lines = [
        {"timestamp": index, "input_length": 600, "output_length": 20, "hash_ids": [0, 1 + index]}
        for index in range(2)
    ]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_bench_writes_what_it_shows(kvgrove_command, tmp_path, trace):
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "csv", "png")}
    done = kvgrove_command(
        *(
            "bench",
            "attention",
            "1,4_64,16",
            "--rollouts",
            "1x2",
            "--trace",
            trace,
            "--requests",
            2,
        ),
        *("--json", files["json"], "--csv", files["csv"], "--plot", files["png"], *SMALL),
    )
    assert done.code == 0, done.err
    tree, rollouts, traced = json.loads(files["json"].read_text())["results"]
    assert (tree["attended_tokens"], tree["distinct_tokens"]) == (320, 128)
    assert (rollouts["rows"], traced["distinct_tokens"]) == (2, 512 + 2 * 98)
    assert tree["speedup"] == tree["sdpa_us"] / tree["kvgrove_us"]
    assert f"{tree['speedup']:.2f}x" in done.out
    assert "=[red]$x^$\\x1b.jsonl" in done.out
    with files["csv"].open(newline="") as file:
        assert [row["batch"][:3] for row in csv.DictReader(file)] == ["1,4", "rol", "'=["]
    assert files["png"].read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "features",
    [["--queries", 9], ["--mla", "--queries", 2], ["--fp8"], ["--deterministic"]],
    ids=str,
)
def test_bench_takes_each_feature(kvgrove_command, tmp_path, features):
    path = tmp_path / "out.json"
    done = kvgrove_command(
        "bench", "attention", "1,4_64,16", *features, "--wrapper", "--json", path, *SMALL
    )
    assert done.code == 0, done.err
    (result,) = json.loads(path.read_text())["results"]
    assert result["distinct_tokens"] == 128
    assert result["wrapper_us"] > 0
    assert (result["plain_us"] is None) == ("--queries" in features)


def test_random_batches_end_in_a_summary(kvgrove_command, monkeypatch, tmp_path):
    monkeypatch.setattr("kvgrove.workloads.random_batches._MAX_ROW_TOKENS", 400)
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "csv", "svg")}
    done = kvgrove_command(
        *("bench", "attention", "--random", 4, "--seed", 1, "--device", "cpu"),
        *("--json", files["json"], "--csv", files["csv"], "--plot", files["svg"]),
    )
    assert done.code == 0, done.err
    results = json.loads(files["json"].read_text())["results"]
    with files["csv"].open(newline="") as file:
        saved = [(row["batch"], int(row["q_heads"])) for row in csv.DictReader(file)]
    assert saved == [(batch.name, shape.q_heads) for batch, shape in random_batches(4, 1, 2**25)]
    speedups = [row["speedup"] for row in results]
    shared = [r["speedup"] for r in results if r["distinct_tokens"] / r["attended_tokens"] < 0.5]
    assert done.out.splitlines()[-4:] == [
        f"Speed-up over gather+SDPA: {geometric_mean(speedups):.2f}x",
        f"Where most blocks are shared ({len(shared)} of 4): {geometric_mean(shared):.2f}x",
        f"Worst: {min(speedups):.2f}x, on {results[speedups.index(min(speedups))]['batch']}",
        f"Under 0.95x: {sum(speedup < 0.95 for speedup in speedups)} of 4",
    ]
    assert "speed-up over gather+SDPA" in files["svg"].read_text()


def test_mixed_batches_are_checked_and_timed(kvgrove_command, monkeypatch):
    monkeypatch.setattr("kvgrove.workloads.random_batches._MAX_ROW_TOKENS", 200)
    done = kvgrove_command("bench", "attention", "--random", 2, "--mixed", "--device", "cpu")
    assert done.code == 0, done.err
    assert "random batches with prefills" in done.out


def test_the_serving_suite_against_fa3s_faster_way(kvgrove_command, monkeypatch, tmp_path):
    """On the CPU, with exact attention in FA3's place, and each case cut to two short rows."""
    seen = []

    def attend(q, k, v, *, block_table, seqused_k, cu_seqlens_q, scheduler_metadata, **options):
        seen.append((q.dtype, scheduler_metadata, options["num_splits"]))
        wide = (each.float() for each in (q, k, v))
        return exact_attention(*wide, block_table, seqused_k, query_lens=cu_seqlens_q.diff())[0]

    def shortened(seed):
        for case in list(serving_cases(seed))[3:7]:
            batch = tree_batch("2_40", case.heads.block_size)
            query_lens = case.batch.query_lens[[0, -1]].clip(max=9)
            yield case._replace(batch=replace(batch, query_lens=query_lens))

    module = SimpleNamespace(flash_attn_varlen_func=attend)
    module.get_scheduler_metadata = lambda num_splits, **_: num_splits
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", module)
    monkeypatch.setattr(fa3, "can_run", lambda _: True)
    monkeypatch.setattr("kvgrove.workloads.serving.serving_cases", shortened)
    path = tmp_path / "out.json"
    done = kvgrove_command("bench", "attention", "--serving", "--device", "cpu", "--json", path)
    assert done.code == 0, done.err
    results = json.loads(path.read_text())["results"]
    assert [row["fp8"] for row in results] == [False, True, False, False]
    assert all(row["speedup"] == row["fa3_us"] / row["kvgrove_us"] for row in results)
    assert {*seen} == {(kind, n, n) for kind in (torch.float32, FP8) for n in (0, 32)}


@pytest.fixture
def bench_xqa(kvgrove_command, monkeypatch, tmp_path):
    """Runs --xqa on the CPU, with exact attention and then `finish` in FlashInfer's place."""

    def run(finish):
        def decode(q, caches, *, block_tables, seq_lens, bmm1_scale, **_):
            return finish(exact_attention(q, *caches, block_tables, seq_lens, bmm1_scale)[0])

        module = SimpleNamespace(xqa_batch_decode_with_kv_cache=decode)
        monkeypatch.setitem(sys.modules, "flashinfer.decode", module)
        monkeypatch.setattr(xqa, "check_xqa", lambda _: None)
        path = tmp_path / "out.json"
        return kvgrove_command("bench", "attention", "1,4_64,9", "--xqa", "--json", path, *SMALL)

    return run


def test_xqa_has_a_column_of_its_own(bench_xqa, tmp_path):
    done = bench_xqa(torch.Tensor.float)
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert f"{result['xqa_us']:,.1f}" in done.out
    assert f"Speed-up over XQA: {result['xqa_us'] / result['kvgrove_us']:.2f}x" in done.out
    assert (result["baseline"], result["call_us"]) == ("sdpa", None)


def test_xqa_that_is_wrong_or_does_not_build_is_named(bench_xqa):
    def fail(_):
        raise RuntimeError("Ninja build failed.\nPages of output")

    assert "xqa is wrong on 1,4_64,9" in bench_xqa(lambda out: out * 1.001).err
    assert bench_xqa(fail).err.endswith("could not build or run XQA: Ninja build failed.\n")


@pytest.mark.parametrize(("width", "column"), [(80, False), (120, True)])
def test_the_hosts_time_has_a_column_where_it_fits(kvgrove_command, monkeypatch, width, column):
    monkeypatch.setattr(
        "kvgrove.bench.attention.measure", lambda *a, **k: replace(measure(*a, **k), call_us=21.5)
    )
    monkeypatch.setattr("kvgrove.cli.terminal._UNWRAPPED_WIDTH", width)
    done = kvgrove_command("bench", "attention", "2_16", *SMALL)
    assert ("call" in done.out.splitlines()[2].split()) == column
    assert "The host's time for an eager call: median 21.5, most 21.5" in done.out


def test_a_wrong_result_is_not_timed(kvgrove_command, monkeypatch, tmp_path):
    right = kg.attention
    monkeypatch.setattr(kg, "attention", lambda *args, **kwargs: right(*args, **kwargs) * 1.001)
    done = kvgrove_command("bench", "attention", "2_16", "--json", tmp_path / "out.json", *SMALL)
    assert done.code == 1
    assert "kvgrove is wrong on 2_16" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["1,4_64"], "2 node counts but 1 token counts"),
        (["--rollouts", "0x4"], "--rollouts takes prompts x samples"),
        (["--trace", "nowhere.jsonl"], "nowhere.jsonl"),
        (["2_16", "--csv", "nowhere/out.csv"], "the folder nowhere does not exist"),
        (["2_16", "--device-plan", "--device", "cpu"], "--device-plan needs a GPU"),
        (["2_16", "--head-dim", 576, "--kv-heads", 1], "--head-dim must be between 1 and 256"),
        (["2_16", "--head-dim", 520, "--kv-heads", 2], "--head-dim must be between 1 and 512"),
        (["2_16", "--q-heads", 7], "num_q_heads must be a multiple of num_kv_heads"),
        (["8_16000000", "--block-size", 65536, "--q-heads", 1024, "--kv-heads", 1024], "GiB"),
        (["--random", 2, "2_16"], "so it cannot take a tree"),
        (["--random", 2, "--kv-heads", 8], "so it cannot take --kv-heads"),
        (["--random", 2, "--xqa"], "so it cannot take --xqa"),
        (["--serving", "--random", 2], "--serving has its own batches and shapes"),
        (["--random", 2, "--mixed", "--queries", 2], "so it cannot take --queries"),
        (["--mixed"], "it needs --random N"),
        (["2_16", "--planner", "--device", "cpu"], "--planner needs a GPU"),
        (["--xqa", "--device", "cpu"], "--xqa needs a Hopper or Blackwell GPU"),
        (["--xqa", "--block-size", 8], "--xqa needs blocks of 16, 32, 64 or 128, got 8"),
        (["--xqa", "--head-dim", 80], "--xqa needs heads of 64, 128 or 256, got 80"),
        (["--xqa", "--queries", 2], "--xqa needs one query a row"),
        (["--xqa", "--mla"], "not --mla"),
        (["--xqa", "--fp8"], "not --fp8"),
    ],
)
def test_bad_input_gets_one_line(kvgrove_command, args, message):
    done = kvgrove_command("bench", "attention", *args)
    assert done.code == 1
    assert message in done.err
    assert done.err.count("\n") == 1


@pytest.mark.parametrize("option", ["--json", "--csv"])
def test_results_never_overwrite_the_trace(kvgrove_command, trace, option):
    before = trace.read_bytes()
    done = kvgrove_command("bench", "attention", "--trace", trace, "--requests", 2, option, trace)
    assert "would overwrite the trace" in done.err
    assert trace.read_bytes() == before


def test_more_requests_than_the_trace_has(kvgrove_command, trace):
    assert "has 2 requests, but --start 0 and" in kvgrove_command("explain", "--trace", trace).err


def test_explain_draws_the_tree_and_counts_its_tokens(kvgrove_command):
    lines = kvgrove_command("explain", "1,2,8_512,64,100", "--device", "cpu").out.splitlines()
    assert lines[:4] == [
        "1,2,8_512,64,100: 8 rows",
        "└─ 512 tokens, 8 rows",
        "   └─ 2 x (64 tokens, 4 rows)",
        "      └─ 4 tails of 100 tokens",
    ]
    counts = [line.split()[:2] for line in lines[5:8]]
    assert counts == [["attended", "5,408"], ["distinct", "1,440"], ["loaded", "1,440"]]


def test_explain_says_what_it_leaves_out(kvgrove_command):
    done = kvgrove_command("explain", "--rollouts", "5x2", "--max-lines", 4)
    assert "... and 7 more lines" in done.out


@pytest.mark.gpu
def test_bench_on_a_gpu(kvgrove_command):
    done = kvgrove_command("bench", "attention", "1,8_640,32")
    assert done.code == 0, done.err
    assert "unshared" in done.out
    assert "The host's time for an eager call" in done.out


@pytest.mark.gpu
@pytest.mark.skipif(find_spec("flashinfer") is None, reason="needs FlashInfer")
def test_xqa_on_a_gpu(kvgrove_command):
    if torch.cuda.get_device_capability()[0] not in (9, 10, 12):
        pytest.skip("needs a Hopper or Blackwell GPU")
    done = kvgrove_command("bench", "attention", "1,8_640,9", "--rollouts", "2x2", "--xqa")
    assert done.code == 0, done.err
    assert "Speed-up over XQA" in done.out
