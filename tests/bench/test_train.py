import json
from unittest.mock import Mock

import pytest
import torch

import kvgrove as kg
from kvgrove.bench import train
from kvgrove.training.context import TreeContext

TOY = ("bench", "train", "--layers", 1, "--repeats", 1, "--workload", "code")


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_benchmark_reports_every_contender(kvgrove_command, tmp_path, place):
    outcome = kvgrove_command(*TOY, "--device", place, "--json", path := tmp_path / "figures.json")
    assert outcome.code == 0, outcome.err
    figures = json.loads(path.read_text())["results"]["code"]
    assert figures["packing"]["kvgrove"]["ms"] > 0
    peers = [("attention", "repeated"), ("pass", "unpatched")]
    for part, peer in peers + [("attention", "flex")] * (place == "cuda"):
        ratio = figures[part][peer]["ms"] / figures[part]["kvgrove"]["ms"]
        assert f"({ratio:.2f}x)" in outcome.out


def test_the_benchmark_checks_and_times_a_hybrid(kvgrove_command):
    options = ("--shape", "qwen3.5-4b", "--layers", 2, "--part", "pass", "--device", "cpu")
    outcome = kvgrove_command(*TOY, *options)
    assert outcome.code == 0, outcome.err
    assert "unpatched" in outcome.out


def test_micro_batches_add_up_to_the_same_gradient(kvgrove_command, monkeypatch):
    monkeypatch.setattr(train, "_micro_batches", Mock(return_value=3))
    outcome = kvgrove_command(*TOY, "--part", "pass", "--device", "cpu")
    assert outcome.code == 0, outcome.err
    assert "in 3 micro-batches" in outcome.out


@pytest.mark.parametrize(("row_gib", "count"), [(0.95, 1), (1.1, 2), (2.0, 4)])
def test_rows_are_split_only_if_they_do_not_fit(monkeypatch, row_gib, count):
    monkeypatch.setattr(train, "_time_and_memory", Mock(return_value={"peak_gib": row_gib}))
    monkeypatch.setattr(train, "free_bytes", Mock(return_value=72 * 2**30))
    assert train._micro_batches(Mock(), 64, torch.device("cuda")) == count


@pytest.mark.parametrize("name", train.WORKLOADS)
def test_each_workload_packs_into_as_many_tokens(name):
    assert len(kg.pack_tree(train.WORKLOADS[name].draw(1000, seed=0))) == 32_768


def test_flex_attention_is_given_the_same_tree(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    tree = kg.pack_tree(train.Groups(2, 9, 3, 4).draw(100, seed=0))
    q, k, v = (torch.randn(len(tree), heads, 16) for heads in (4, 2, 2))
    torch.testing.assert_close(train._flex(tree)(q, k, v), kg.tree_attention(q, k, v, tree))


@pytest.mark.parametrize("part", ["attention", "pass"])
def test_no_wrong_result_is_timed(kvgrove_command, monkeypatch, part):
    def halved(function):
        def wrong(*args, **options):
            out = function(*args, **options)
            return (out + out.detach()) / 2  # in its gradient only

        return wrong

    monkeypatch.setattr(train, "tree_attention", halved(train.tree_attention))
    monkeypatch.setattr(TreeContext, "unpack", halved(TreeContext.unpack))
    with pytest.raises(RuntimeError, match="gave a wrong result, so it was not timed"):
        kvgrove_command(*TOY, "--device", "cpu", "--part", part)
