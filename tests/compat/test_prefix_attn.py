"""Programs written for PAT, with only their imports changed."""

import random
import time
from importlib import import_module

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

from kvgrove.compat import prefix_attn as pat
from tests.attn.strategies import batches

SCALE = 64**-0.5


class Case:
    """Random data for a group, and what `attention_ref` makes of it."""

    def __init__(self, group, device):
        self.group, self.rows, self.device = group, group.get_block_ids(), device
        blocks = 1 + max(max(row, default=0) for row in self.rows)
        self.lengths, k, v, mask, self.table, *self.caches = pat.generate_random_kv_cache(
            group, blocks, group.block_size, 2, 64, device=device
        )
        self.q = torch.randn(len(group), 1, 8, 64, dtype=torch.float16, device=device)
        self.expected, _ = pat.attention_ref(self.q, k, v, key_padding_mask=mask)

    def check(self, *plan, order=slice(None)):
        out = torch.full_like(self.q, torch.nan)
        assert pat.prefix_attn_with_kvcache(self.q[order], *self.caches, *plan, SCALE, out) is None
        assert_close(out, self.expected[order], atol=2e-3, rtol=2e-3)

    def check_info(self, info):
        info.to_tensor(self.device)
        order = slice(None) if info.sort_index is None else info.sort_index
        if info.sort_index is not None:
            assert order[info.reverse_index].tolist() == list(range(len(self.rows)))
        tables = (info.q_tables, info.block_tables, info.num_seqs_per_CTAs, info.CTA_ranks)
        sizes = (info.max_split_per_seq, info.max_seqs_in_CTA, info.max_blocks_in_CTA)
        self.check(info.num_split_per_seq, *tables, info.kv_in_CTAs, info.MNWs, *sizes, order=order)

    def check_box(self, box):
        box.sort_by_kv_desc()
        assert box.kv_in_CTA == sorted(box.kv_in_CTA, reverse=True)
        box.to_tensor(self.device)
        info = pat.KernelInfo(*([column] for column in vars(box).values()))
        info.num_split_per_seq = [
            ((box.q_table <= row) & (row < box.q_table + box.num_seqs_per_CTA)).sum().item()
            for row in range(len(self.rows))
        ]
        self.check(info)


def manual_group():
    return pat.create_seq_group([[0, 1, 5], [0, 2, 6], [3, 4, 7]], [33] * 3, 16)


GROUPS = {
    "manual": manual_group,
    "tree": lambda: pat.generate_tree_seqs("1,2,20_128,32,16", 16)[0],
    "random": lambda: pat.generate_random_prefix_seqs(40, 200, 9, 1, 0.4, 16)[0],
    "same-blocks-other-lengths": lambda: pat.create_seq_group([[0, 1]] * 3, [30, 16, 20], 16),
}


@pytest.mark.parametrize("make_group", GROUPS.values(), ids=GROUPS)
def test_the_compiled_planner(device, make_group):
    case = Case(make_group(), device)
    tree = pat.PrefixTreeCPP(16)
    table = case.table.cpu().clone()
    tree.build_radix_tree(case.group.seqlens, table)
    tree.pack_schedule(MNWs=None, HRatio=4, kvHead=2)
    table.fill_(-1)
    tree.kernel_info.to_gpu(device)
    case.check(tree)
    out = torch.empty_like(case.q)
    pat.prefix_attn_with_kvcache(case.q, *case.caches, tree=tree, softmax_scale=SCALE, out=out)
    assert_close(out, case.expected, atol=2e-3, rtol=2e-3)


def check_python_planners(group, device):
    case, tree = Case(group, device), pat.PrefixTree(16)
    tree.build_radix_tree(group.seqlens, case.rows)
    case.check_info(tree.pack_schedule(HRatio=4, kvHead=2))
    case.check_info(tree.pack_schedule([[8, 32, 1]], HRatio=4))
    case.check_info(tree.naive_schedule(HRatio=4))
    case.check_info(pat.schedule(group.seqlens, case.rows, 16, 3, None, 4))
    case.check_info(pat.schedule_naive(group.seqlens, case.rows, device))
    group.sort()
    case = Case(group, device)
    case.check_box(pat.pack_prefix_blocks(group, 16, k=4))
    case.check_box(pat.pack_without_prefix(group, 16))


def test_the_python_planners_can_be_run(device):
    check_python_planners(manual_group(), device)


@settings(max_examples=25)
@given(batches(16).filter(lambda batch: any(batch[1])))
def test_the_python_planners_are_right_on_any_batch(batch):
    check_python_planners(pat.create_seq_group(*batch, 16), "cpu")


def test_items_are_the_nodes_of_the_tree():
    tree = pat.PrefixTree(16)
    tree.build_radix_tree([33] * 3, manual_group().get_block_ids())
    info = tree.pack_schedule(HRatio=4)
    columns = (info.q_tables, info.block_tables, info.kv_in_CTAs, info.CTA_ranks)
    assert sorted(zip(*(column[0] for column in columns), strict=True)) == [
        ([0], [1, 5], 17, 1),
        ([0, 1], [0], 16, 0),
        ([1], [2, 6], 17, 1),
        ([2], [3, 4, 7], 33, 0),
    ]
    assert info.num_split_per_seq == [2, 2, 1]
    assert (info.max_split_per_seq, info.max_seqs_in_CTA, info.max_blocks_in_CTA) == (2, 2, 3)


def test_tree_sequences():
    group, blocks = pat.generate_tree_seqs("1,2,4_32,16,16", 16)
    assert (blocks, group.seqlens, group.is_sorted) == (8, [64] * 4, False)
    group.sort()
    assert group.get_block_ids() == [[0, 1, 2, 4], [0, 1, 2, 5], [0, 1, 3, 6], [0, 1, 3, 7]]


def test_random_prefix_sequences():
    group, blocks = pat.generate_random_prefix_seqs(10, 160, 30, 1, 0.3, 16, seed=4)
    rows = group.get_block_ids()
    assert (
        rows == pat.generate_random_prefix_seqs(10, 160, 30, 1, 0.3, 16, seed=4)[0].get_block_ids()
    )
    assert [len(row) for row in rows] == [-(-length // 16) for length in group.seqlens]
    assert [sorted(row[:3]) == [0, 1, 2] for row in rows] == [n >= 48 for n in group.seqlens]
    private = sorted(block for row in rows for block in row if block >= 3)
    assert private == list(range(3, blocks))


def test_groups():
    random.seed(0)
    group = pat.SeqGroup(4, 8, 8, 2)
    group.sequences[1].seqlen = 7
    group.set_common_prefix_blocks([5, 6])
    assert (group.get_padded_block_ids(), group.seqlens) == ([[5, 6], [-1, -1]], [8, 7])
    group.add_random_prefix_blocks([[9]])
    assert (group.max_num_blocks, group.max_seqlen, len(group)) == (3, 12, 2)
    assert sorted([pat.PackedBox(kv_in_CTA=[1]), pat.PackedBox(kv_in_CTA=[9])])[0].kv_in_CTA == [9]


def test_the_dense_reference():
    q, k, v = torch.randn(2, 3, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(2, 5, 2, 8)
    queries, keys = (
        torch.arange(3) < torch.tensor([[3], [1]]),
        torch.arange(5) < torch.tensor([[2], [5]]),
    )
    out, probabilities = pat.attention_ref(q, k, v, queries, keys, reorder_ops=True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), keys[:, None, None], enable_gqa=True
    )
    assert_close(out, expected.transpose(1, 2) * queries[..., None, None])
    assert_close(probabilities.sum(-1), queries[:, None].expand(2, 4, 3).float())


def test_padding():
    assert pat.make_tensor_with_pad([[1], [2, 3]], 9, torch.int32, 3).tolist() == [
        [1, 9, 9],
        [2, 3, 9],
    ]
    with pytest.raises(ValueError, match="max_len must be at least 2, got 1"):
        pat.make_tensor_with_pad([[2, 3]], 0, torch.int32, max_len=1)


def test_the_floor_is_the_larger_of_reading_and_arithmetic():
    def floor_us(tree):
        table = torch.tensor(pat.generate_tree_seqs(tree, 32)[0].get_block_ids())
        return 1000 * pat.calc_theoretical(table, 64, 8, 128)

    assert floor_us("4_4096") == pytest.approx(4 * 4096 * 4096 / 3.05e6)
    assert floor_us("1,512_4096,32") == pytest.approx(512 * 4128 * 4 * 64 * 128 / 7.6e8)


def test_timers_by_a_scripted_clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def spend(milliseconds):
        now[0] += milliseconds / 1000

    costs = iter([50] * 10 + [1, 9, 2])
    assert pat.Timer(lambda: spend(next(costs)), 3) == pytest.approx(2)
    with pat.CPUTimer("cpu") as timer, pat.CPUTimer("cpu", disable=True) as disabled:
        spend(7)
    assert (timer.elapsed_time_ms(), disabled.elapsed_time) == (pytest.approx(7), 0)
    with pat.GPUTimer("cpu") as timer:
        for cost in [50] * 10 + [2, 4]:
            timer.start()
            spend(cost)
            timer.record()
    assert timer.elapsed_time_ms() == pytest.approx(3)


@pytest.mark.gpu
def test_timers_and_the_floor_on_a_gpu():
    table = torch.arange(64, device="cuda").view(4, 16)
    assert pat.Timer(table.sum, 3) > 0
    assert pat.calc_theoretical(table, 8, 8, 128) == 2 * pat.calc_theoretical(table[:2], 8, 8, 128)


@pytest.mark.parametrize(
    ("module", "names"),
    {
        "_prefix_attn": "PrefixTreeCPP prefix_attn_with_kvcache",
        "block_scheduler": "schedule schedule_naive pack_prefix_blocks pack_without_prefix",
        "calc_theoretical": "calc_theoretical",
        "data_class": "Sequence SeqGroup create_seq_group PackedBox KernelInfo",
        "prefix_tree": "PrefixTree",
        "utils": "generate_tree_seqs generate_random_kv_cache attention_ref Timer GPUTimer",
    }.items(),
)
def test_names_are_under_their_submodules_too(module, names):
    for name in names.split():
        assert getattr(import_module(f"{pat.__name__}.{module}"), name) is getattr(pat, name)


def test_misuse_is_named():
    case = Case(manual_group(), "cpu")
    with pytest.raises(ValueError, match="call build_radix_tree first"):
        case.check(pat.PrefixTreeCPP(16))
    with pytest.raises(TypeError, match="tree must be a PrefixTreeCPP or a KernelInfo, got Prefix"):
        case.check(pat.PrefixTree(16))
    with pytest.raises(ValueError, match="each of q's 3 sequences, got 1 counts"):
        case.check(pat.schedule_naive([3], [[0]], "cpu"))
    with pytest.raises(TypeError, match=r"prefix_attn_with_kvcache\(\) missing 1 .* 'out'"):
        case.check()
    with pytest.raises(ValueError, match="must be sorted"):
        pat.pack_prefix_blocks(case.group, 16)
    with pytest.raises(ValueError, match="a value of query_tables must be between 0 and 2, got 3"):
        case.check(pat.KernelInfo([[[3]]], [[[0]]], [[1]], [[0]], [[16]]))
