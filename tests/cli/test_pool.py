import json
import sys
from types import SimpleNamespace

import pytest

import kvgrove as kg

SMALL = ("bench", "pool", "--num-gpu-blocks", 64, "--num-iteration", 3)
VLLM = "vllm.v1.core.block_pool"


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    """With torch loaded, the collections between timings would take most of the test's time."""
    monkeypatch.setattr("gc.collect", lambda: 0)


def test_without_vllm(kvgrove_command, monkeypatch):
    monkeypatch.setitem(sys.modules, VLLM, None)
    done = kvgrove_command(*SMALL)
    rows = [line.split() for line in done.out.splitlines() if line.startswith(" kvgrove")]
    assert [row[1] for row in rows[:-1]] == ["10", "50"]
    assert (done.code, "vLLM" in done.out, "vLLM is left out" in done.err) == (0, False, True)


@pytest.mark.parametrize(("flags", "evictions"), [([], 0), (["--hashed"], 3 * 63)])
def test_beside_a_peer(kvgrove_command, monkeypatch, tmp_path, flags, evictions):
    pools = []

    def peer(num_gpu_blocks, enable_caching, hash_block_size):
        pools.append(kg.BlockPool(num_gpu_blocks, enable_caching, hash_block_size, False))
        pools[-1].metrics_collector = SimpleNamespace(
            on_block_allocated=lambda _: None, on_block_evicted=(evicted := []).append, all=evicted
        )
        return pools[-1]

    monkeypatch.setitem(sys.modules, VLLM, SimpleNamespace(BlockPool=peer))
    files = ["--json", tmp_path / "out.json", "--csv", tmp_path / "out.csv"]
    done = kvgrove_command(*SMALL, "--allocate-blocks", 2, 63, *flags, *files)

    assert (done.code, done.out.count("vs vLLM")) == (0, 2)
    assert (len(pools[-1].metrics_collector.all), pools[-1].get_usage()) == (evictions, 0)
    cycles = json.loads((tmp_path / "out.json").read_text())["cycles"]
    assert [(row["blocks"], row["pool"]) for row in cycles] == [
        (blocks, pool) for blocks in (2, 63) for pool in ("kvgrove", "vLLM")
    ]
    assert all(0 < row["get_mean_us"] <= row["get_worst_us"] for row in cycles)
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 5


def test_more_blocks_than_the_pool_has(kvgrove_command):
    done = kvgrove_command(*SMALL, "--allocate-blocks", 64)
    assert (done.code, done.out) == (1, "")
    assert "must be between 1 and 63, got 64" in done.err
