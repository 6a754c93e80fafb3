"""What `plan` and `attention` accept, and what they say about the rest."""

import re

import numpy as np
import pytest
import torch

import kvgrove as kg
from tests.attn.scenes import decode_scene


@pytest.fixture
def scene(device):
    return decode_scene([[0, 1, 2, 3, 4], [0, 1, 2, 3, 5], [6]], [80, 70, 3], device)


FORMS = {
    "list": lambda array, device: array.tolist(),
    "tuple-of-arrays": lambda array, device: tuple(array),
    "int8": lambda array, device: array.astype(np.int8),
    "uint16": lambda array, device: array.astype(np.uint16),
    "uint64": lambda array, device: array.astype(np.uint64),
    "big-endian": lambda array, device: array.astype(">i4"),
    "reversed-memory": lambda array, device: array[::-1].copy()[::-1],
    "read-only": lambda array, device: np.broadcast_to(array, array.shape),
    "int16-tensor": lambda array, device: torch.tensor(array, device=device).short(),
    "int64-tensor": lambda array, device: torch.tensor(array, device=device).long(),
    "strided-tensor": lambda array, device: torch.tensor(array.repeat(2, -1), device=device)[
        ..., ::2
    ],
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_indices_of_any_integer_type_and_stride(scene, device, form):
    given = {"block_table": form(scene.table, device), "seq_lens": form(scene.lengths, device)}
    plans = [scene.plan(**indices, deterministic=True) for indices in (given, {})]
    assert torch.equal(*(scene.run(plan)[0] for plan in plans))


def test_rows_of_a_list_need_no_padding(scene):
    scene.check(scene.plan(block_table=[[0, 1, 2, 3, 4], [0, 1, 2, 3, 5], [6]]))


def test_a_plan_with_no_device_named_serves_the_tensors_that_come(scene):
    scene.check(scene.plan(device=None))


HUGE = torch.zeros(1, dtype=torch.int32).expand
BAD_PLANS = [
    ({"block_table": [[0] * 5, [0, 1, -1, 3, 4], [0]]}, "block_table[1, 2] must be a block id"),
    ({"block_table": [[0] * 5, [0] * 5, [2**32]]}, "block_table[2, 0] must be a block id from 0"),
    ({"block_table": [[0] * 5, [0] * 4, [0]]}, "is 70, but that row of block_table holds only 64"),
    ({"seq_lens": [97, 1, 1]}, "seq_lens[0] is 97, but that row of block_table holds only 96"),
    ({"seq_lens": [1, -1, 1]}, "seq_lens[1] must be between 0 and 16,777,216, got -1"),
    ({"seq_lens": [1, 1]}, "block_table has 3 rows, but seq_lens has 2"),
    ({"seq_lens": [[1, 1, 1]]}, "seq_lens must have shape [rows], got [1, 3]"),
    ({"seq_lens": [1.0, 1.0, 1.0]}, "seq_lens must hold integers, got float64"),
    ({"seq_lens": None}, "seq_lens must hold integers, got object"),
    ({"block_table": torch.zeros(3, 6).bfloat16()}, "must hold integers, got torch.bfloat16"),
    ({"block_table": torch.zeros(3, 6).bool()}, "block_table must hold integers, got bool"),
    ({"block_table": np.zeros(3, int)}, "block_table must have shape [rows, blocks], got [3]"),
    ({"block_table": HUGE(2**30, 4), "seq_lens": HUGE(2**30)}, "the limit is 262,144"),
    ({"block_table": HUGE(1, 2**30), "seq_lens": [2**24 + 1]}, "between 0 and 16,777,216"),
    ({"block_table": HUGE(2**10, 2**20), "seq_lens": [2**24] * 2**10}, "must be a contiguous"),
    ({"block_table": [[0] * 2**16] + [[0]] * 2**13}, "8,193 x 65,536 entries"),
    ({"num_q_heads": torch.tensor(2.0)}, "num_q_heads must be an integer"),
    ({"num_q_heads": 7}, "num_q_heads must be a multiple of num_kv_heads, got 7 and 2"),
    ({"num_kv_heads": 0}, "num_kv_heads must be between 1 and 1,024, got 0"),
    ({"head_dim": 576}, "head_dim must be between 1 and 512, got 576"),
    ({"block_size": 16.0}, "block_size must be an integer, got 16.0"),
    ({"num_kv_heads": 1, "head_dim": 640}, "head_dim must be between 1 and 576, got 640"),
    ({"window": 0}, "window must be at least 1, got 0"),
    ({"query_lens": [1, 1]}, "block_table has 3 rows, but query_lens has 2"),
    ({"query_lens": [1, -1, 1]}, "query_lens[1] must be between 0 and 16,777,216, got -1"),
    ({"query_lens": [1, 1, 4]}, "query_lens[2] is 4, but seq_lens[2] is only 3"),
    ({"query_lens": [2**24] * 3, "causal": False}, "query_lens add up to 50,331,648"),
    ({"device": "tpu"}, "device must be 'cpu', 'cuda' or 'cuda:N', got 'tpu'"),
    ({"device": "cuda:99"}, "device cuda:99 was asked for"),
]  # fmt: skip


@pytest.mark.parametrize(("change", "message"), BAD_PLANS, ids=[case[1] for case in BAD_PLANS])
def test_plan_names_what_is_wrong(scene, change, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        scene.plan(**change)


BAD_CALLS = [
    ("q", lambda q: q[:2], "q must have shape [3, 8, 64], got [2, 8, 64]"),
    ("q", lambda q: q[:, :4], "q must have shape [3, 8, 64], got [3, 4, 64]"),
    ("q", lambda q: q.double(), "q must have dtype torch.float16 or torch.bfloat16 or"),
    ("q", lambda q: q.tolist(), "q must be a torch.Tensor, got list"),
    ("q", lambda q: q.to("meta"), "q must be on the plan's device"),
    ("k_cache", lambda k: k[:6], "uses block id 6, but k_cache has only 6 blocks"),
    ("v_cache", lambda v: v[:2], "uses block id 6, but v_cache has only 2 blocks"),
    ("k_cache", lambda k: k[:, :8], "k_cache must have shape [blocks, 16, 2, 64]"),
    ("v_cache", lambda v: v.bfloat16(), "v_cache must have dtype torch.float16, got"),
    ("v_cache", lambda v: v.to("meta"), "v_cache must be on device"),
    ("k_cache", lambda k: k.byte(), "pass k_cache.view(torch.float8_e4m3fn)"),
    (
        "v_cache",
        lambda v: v.repeat(1, 1, 1, 5),
        "v_cache's heads must be 1 to 256 wide beside keys of 64, got",
    ),
    ("k_scale", lambda _: 0.5, "k_scale is for FP8 caches, but this one is torch.float16"),
    ("softcap", lambda _: -1, "softcap must be between 1e-6 and 1e12, or 0 for none, got -1"),
    ("sinks", lambda _: [0] * 8, "sinks must be a torch.Tensor, got list"),
    ("plan", lambda plan: plan.stats, "plan must come from kvgrove.plan, got PlanStats"),
    ("scale", lambda _: torch.nan, "scale must be finite, got nan"),
    ("scale", lambda _: 1e-50, "scale must be 0, or between 1e-30 and 1e30 in size"),
    ("scale", lambda _: torch.ones(2), "scale must be a number"),
    ("out", lambda out: out.as_strided(out.shape, (1, 1, 1)), "must not overlap; got strides"),
    ("scale", lambda _: "1", "scale must be a number, got '1'"),
    ("out", lambda out: out[:, :1].expand_as(out), "out is written to, so its elements must not"),
    ("out", lambda out: out.float(), "out must have dtype torch.float16, got torch.float32"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_attention_names_what_is_wrong_and_writes_nothing(scene, name, spoil, message):
    out = torch.ones_like(scene.q)
    arguments = {"q": scene.q, "k_cache": scene.k, "v_cache": scene.v, "out": out}
    arguments["plan"] = scene.plan()
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        kg.attention(**arguments | {name: spoil(arguments.get(name))})
    assert (out == 1).all()


@pytest.mark.parametrize(
    ("heads", "dim", "widths", "message"),
    [
        (2, 96, (64, 32), "mla_attention needs a plan with num_kv_heads=1, got 2"),
        (1, 64, (64, 32), "head_dim must be that of q_nope and q_pe together, 96, got 64"),
        (1, 256, (128, 128), "q_pe at most 64, got 128 and 128"),
    ],
)
def test_mla_names_what_is_wrong(heads, dim, widths, message):
    shape = {"num_q_heads": 2, "num_kv_heads": heads, "head_dim": dim, "block_size": 4}
    queries, caches = (torch.zeros(1, size, sum(widths)).split(widths, -1) for size in (2, 4))
    with pytest.raises(ValueError, match=message):
        kg.mla_attention(*queries, *caches, kg.plan([[0]], [1], **shape), 1.0)


def test_a_head_that_only_mla_can_have():
    plan = kg.plan([[0]], [1], num_q_heads=1, num_kv_heads=1, head_dim=576, block_size=1)
    cache = torch.zeros(1, 1, 1, 576)
    with pytest.raises(ValueError, match="head_dim is 576, but attention takes at most 512"):
        kg.attention(cache[0], cache, cache, plan)
