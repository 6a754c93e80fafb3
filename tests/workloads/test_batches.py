import numpy as np
import pytest

from kvgrove.workloads.batches import parse_tree, rollout_batch, trace_batch, tree_batch
from kvgrove.workloads.traces import Request


def distinct_by_column(batch):
    return [len(set(column)) for column in batch.table.T.tolist()]


def test_a_tree_has_its_nodes_on_each_level():
    batch = tree_batch("1,2,4_32,16,16", 16)
    assert distinct_by_column(batch) == [1, 1, 2, 4]
    assert (batch.num_blocks, batch.lengths.tolist()) == (8, [64] * 4)


def test_a_block_that_a_level_only_starts_is_not_shared():
    batch = tree_batch("1,3_20,20", 16)
    assert distinct_by_column(batch) == [1, 3, 3]
    assert batch.lengths.tolist() == [40] * 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2", "a tree is node counts and token counts"),
        ("1_2_3", "a tree is node counts and token counts"),
        ("1,2_16", "2 node counts but 1 token counts"),
        ("0_16", "has a count of 0"),
        ("3,4_16,16", "3 nodes cannot share 4 rows equally"),
    ],
)
def test_a_bad_tree_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_tree(text)


def test_an_enormous_batch_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="too large"):
        tree_batch("1,99999999999_99999999999999999999999,1", 16)
    with pytest.raises(ValueError, match="too large"):
        rollout_batch(10**6, 10**6, 16)


def test_rollouts_share_the_system_prompt_and_their_own_prompts():
    batch = rollout_batch(3, 4, 16)
    assert distinct_by_column(batch)[:93] == [1] * 31 + [3] * 62
    assert np.array_equal(batch.table, rollout_batch(3, 4, 16).table)


def test_requests_are_halfway_through_their_output():
    common = (("chunk", 0), 10)
    requests = [Request(0, (common, (("chunk", 1), 3)), 9), Request(1, (common,), 4)]
    batch = trace_batch("trace", requests, 4)
    assert sorted(batch.lengths) == [12, 17]
    assert distinct_by_column(batch)[:3] == [1, 1, 2]
