import csv
import json

import pytest

from kvgrove import cache_ops
from kvgrove.bench import measure
from kvgrove.runtime.timing import Ceilings

SMALL = ("--head-size", 16, "--device", "cpu")
QUICK = ("--warmup-iter", 0, "--benchmark-iter", 3, "--device", "cpu")


@pytest.fixture(autouse=True)
def in_a_folder_with_no_ceilings_to_measure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "ceilings", lambda device, dtype: Ceilings(1.0, 1.0, 1.0))


@pytest.fixture
def results(kvgrove_command, tmp_path):
    def run(*args):
        outcome = kvgrove_command("bench", *args, "--json", "out.json", "--csv", "out.csv")
        assert (outcome.code, outcome.err) == (0, "")
        assert "GB/s" in outcome.out
        return json.loads((tmp_path / "out.json").read_text())["results"]

    return run


def read_only_csv(folder, pattern):
    (path,) = folder.glob(pattern)
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("layout", ["packed", "nhd", "hnd", "fused"])
def test_gather(results, layout):
    rows = results("gather", "--layout", layout, "--num-heads", 1, *SMALL)
    assert [row["num_tokens"] for row in rows] == [64, 128, 256, 512, 1024, 2048]
    assert rows[0]["gb_per_s"] == pytest.approx(4 * 64 * 16 * 2 / rows[0]["device_us"] / 1e3)


def test_a_wrong_result_is_not_timed(results, monkeypatch):
    monkeypatch.setattr(cache_ops, "gather_cached_kv", lambda *arguments: None)
    with pytest.raises(RuntimeError, match="wrong result"):
        results("gather", "--num-heads", 1, *SMALL)


def test_append(results):
    rows = results("append", "--num-tokens=3", 45, "--page-size", 4, "--rotary-dim", 0, *SMALL)
    listed = [(row["op"], row["num_tokens"]) for row in rows]
    assert listed == [("paged", 3), ("paged", 45), ("MLA", 3), ("MLA", 45)]


def test_cache(results):
    rows = results("cache", "--megabytes", 1, "--layers", 2, *SMALL)
    assert [row["op"] for row in rows] == ["write", "gather", "copy", "swap out", "swap in"] * 2
    assert [row["megabytes"] for row in rows[5:]] == [1] * 5


def test_rope_and_cache(results):
    rows = results("rope-and-cache", "--num-tokens", 1, "--num-tokens", 20, *SMALL)
    assert [row["num_tokens"] for row in rows] == [1, 20] * 2


def test_mrope_sweeps_the_qwen_models(kvgrove_command, tmp_path):
    assert kvgrove_command("bench", "mrope", "--num-tokens", 2, *QUICK).code == 0
    rows = read_only_csv(tmp_path, "mrope_benchmark_results_????????_??????.csv")
    figures = ("mean", "median", "p99", "min", "max")
    assert list(rows[0]) == [
        *("model_name", "tp_size", "num_tokens", "num_heads", "num_kv_heads", "head_dim"),
        *("max_position", "rope_theta", "is_neox_style", "rope_scaling", "dtype"),
        *(f"{path}_{figure}" for path in ("torch", "triton") for figure in figures),
        "speedup",
    ]
    assert "".join(row["tp_size"] for row in rows) == "11" + "248" + "1248" * 2 + "248"
    assert (rows[12]["num_heads"], rows[12]["num_kv_heads"]) == ("3", "1")
    mean = float(rows[0]["torch_mean"]) / float(rows[0]["triton_mean"])
    assert float(rows[0]["speedup"]) == pytest.approx(mean)


def test_mrope_reads_a_folder_whose_name_stays_text(kvgrove_command, tmp_path):
    (folder := tmp_path / "=SUM(1)[red]").mkdir()
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 64}
    (folder / "config.json").write_text(json.dumps(sizes))
    lists = ("--tp-size", 1, 2, "--num-tokens", 1, 3)
    outcome = kvgrove_command(
        "bench", "mrope", "--model-name", folder.name, *lists, "--output-csv", "mine.csv", *QUICK
    )
    assert folder.name in outcome.out
    rows = read_only_csv(tmp_path, "mine_*.csv")
    assert [(row["num_heads"], row["num_tokens"]) for row in rows] == [
        (heads, tokens) for heads in "42" for tokens in "13"
    ]
    assert rows[0]["model_name"] == "'" + folder.name


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("gather", "--num-tokens", 9000), "at most the cache's 8,192 slots"),
        (("gather", "--head-size", 12), "must be a multiple of 8"),
        (("append", "--num-tokens", 4, 0), "Invalid value"),
        (("mrope", "--tp-size", 16), "--tp-size must be at most"),
        (("mrope", "--output-csv", "absent/out.csv"), "does not exist"),
    ],
)
def test_bad_options_end_in_a_message(kvgrove_command, args, message):
    outcome = kvgrove_command("bench", *args, "--device", "cpu")
    assert outcome.code != 0
    assert message in outcome.err
