import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvgrove as kg
from kvgrove.tree.layout import CHAIN_STARTS, ENDS, PARENTS

ROWS = st.lists(st.lists(st.sampled_from([0, 1, 256, 2**40]), max_size=7), max_size=9)


@given(ROWS)
def test_each_distinct_prefix_is_there_once_and_before_its_descendants(rows):
    tree = kg.pack_tree(rows)
    prefixes = {}
    for row, indices in zip(rows, tree.indices, strict=True):
        assert tree.tokens[indices].tolist() == row
        assert tree.positions[indices].tolist() == list(range(len(row)))
        for depth, index in enumerate(indices.tolist()):
            assert prefixes.setdefault(index, row[: depth + 1]) == row[: depth + 1]
    assert len(tree) == len(prefixes) == len({*map(tuple, prefixes.values())})
    ends, parents = tree.links[[ENDS, PARENTS]].tolist()
    for key, prefix in prefixes.items():
        assert prefixes.get(parents[key], []) == prefix[:-1]
        descendants = [query for query, path in prefixes.items() if path[: len(prefix)] == prefix]
        assert sorted(descendants) == list(range(key, ends[key]))


@given(ROWS, st.randoms())
def test_the_order_of_rows_does_not_matter(rows, random):
    tree, shuffled = kg.pack_tree(rows), kg.pack_tree(random.sample(rows, len(rows)))
    assert torch.equal(tree.tokens, shuffled.tokens)
    assert torch.equal(tree.links, shuffled.links)


@pytest.mark.parametrize("branch", [0, 2])
def test_a_path_crosses_few_chains_even_in_a_comb(branch):
    tree = kg.pack_tree([[1] * length + [branch] for length in range(200)])
    starts, parents = tree.links[[CHAIN_STARTS, PARENTS]].tolist()
    for token in range(len(tree)):
        chains = 0
        while token >= 0:
            assert parents[starts[token] + 1 : token + 1] == list(range(starts[token], token))
            token, chains = parents[starts[token]], chains + 1
        assert chains <= math.log2(len(tree)) + 1


def test_rows_may_be_lists_arrays_or_tensors():
    rows = [[5, 6, 7], (5, 6), np.array([5, 8], np.uint16), torch.tensor([9, 5, 9, 6]).int()[1::2]]
    assert kg.pack_tree(iter(rows)).tokens.tolist() == [5, 6, 7, 8]
    assert kg.pack_tree(torch.tensor([[5, 6], [5, 8]])).positions.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("sequences", "error", "message"),
    [
        ("text", TypeError, "sequences must be a list of sequences, got str"),
        ([1, 2], TypeError, r"sequences\[0\] must be a flat list of token ids, got 1"),
        ([[1], "text"], TypeError, r"sequences\[1\] must be a flat list"),
        ([[1], [1.5]], TypeError, r"sequences\[1\] must be a flat list"),
        ([[1, [2]]], TypeError, r"sequences\[0\] must be a flat list"),
        ([torch.ones(2).bfloat16()], TypeError, r"sequences\[0\] must be a flat list"),
        ([[1], [], [-100, 2]], ValueError, r"sequences\[2\] must hold token ids from 0 up, got -1"),
    ],
)
def test_bad_sequences_are_named(sequences, error, message):
    with pytest.raises(error, match=message):
        kg.pack_tree(sequences)
