import numpy as np
import pytest

from kvgrove.workloads.random_batches import HEAD_SHAPES, random_batches


@pytest.fixture(scope="module")
def drawn():
    return list(random_batches(200))


def test_a_seed_gives_the_same_first_batches_whatever_the_count(drawn):
    for seed in (0, 1):
        pairs = zip(random_batches(3, seed), drawn, strict=False)
        assert [np.array_equal(a.table, b.table) for (a, _), (b, _) in pairs] == [seed == 0] * 3


def test_batches_span_shapes_sizes_and_sharing(drawn):
    assert {heads for _, heads in drawn} == set(HEAD_SHAPES)
    rows = [len(batch.lengths) for batch, _ in drawn]
    lengths = np.concatenate([batch.lengths for batch, _ in drawn])
    distinct = np.array([b.num_blocks / (-(-b.lengths // b.block_size)).sum() for b, _ in drawn])
    assert min(rows) == 1
    assert 900 < max(rows) <= 1024
    assert 1 <= lengths.min() < 8
    assert lengths.max() > 30000
    assert np.mean(lengths % 8 != 0) > 0.7
    assert (distinct[::4] == 1).all()
    assert np.histogram(distinct, [0, 0.1, 0.5, 0.999, 1])[0].min() >= 20


def test_only_whole_blocks_are_shared_and_only_as_prefixes(drawn):
    for batch, _ in drawn[:24]:
        before, last = {}, []
        for row, length in zip(batch.table.tolist(), batch.lengths, strict=True):
            blocks = row[: -(-length // batch.block_size)]
            for previous, block in zip([None, *blocks], blocks, strict=False):
                assert before.setdefault(block, previous) == previous
            last.append(blocks[-1])
        assert len(before) == batch.num_blocks
        assert len(set(last) - set(before.values())) == len(last)


def test_caches_keep_within_their_bound(drawn):
    for cases, bound in ((drawn, 2**30), (random_batches(16, 5, 2**25), 2**25)):
        sizes = [batch.num_blocks * shape.block_size * shape.token_bytes for batch, shape in cases]
        assert bound / 2 < max(sizes) <= bound
    with pytest.raises(ValueError, match="cache_bytes"):
        next(random_batches(1, cache_bytes=2**25 - 1))


@pytest.mark.parametrize("heads", HEAD_SHAPES, ids=str)
def test_each_kind_of_forest_fits_the_smallest_cache(monkeypatch, heads):
    monkeypatch.setattr("kvgrove.workloads.random_batches.HEAD_SHAPES", (heads,))
    kinds = [batch.name.split()[1] for batch, _ in random_batches(4, cache_bytes=2**25)]
    assert kinds == ["unshared", "light", "wide", "deep"]


def test_mixed_batches_are_the_same_forests_with_a_budget_of_prefill(drawn):
    mixed = [batch for batch, _ in random_batches(40, mixed=True)]
    for batch, (plain, _) in zip(mixed, drawn, strict=False):
        assert np.array_equal(batch.table, plain.table)
        assert (batch.query_lens.clip(1, batch.lengths) == batch.query_lens).all()
        assert (batch.query_lens - 1).sum() < 8192
    assert max(batch.query_lens.max() for batch in mixed) > 4096
    assert sum(batch.query_lens.min() == 1 < batch.query_lens.max() for batch in mixed) > 20
