import csv
import json

import pytest

import kvgrove as kg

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
        (["2_16", "--q-heads", 7], "num_q_heads must be a multiple of num_kv_heads"),
        (["8_16000000", "--block-size", 65536, "--q-heads", 1024, "--kv-heads", 1024], "GiB"),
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
