"""Small cases with known answers. Most of them once broke another library."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import kvgrove as kg
from kvgrove.attn import planner
from kvgrove.attn.planning.host.build import every_plan
from kvgrove.bench.reference import exact_attention, relative_error
from tests.attn.scenes import decode_scene, tree_scene


def test_rows_in_any_order_ending_anywhere(device, monkeypatch):
    # The first candidate has full tiles. For so small a batch, a tile for each row may be faster.
    monkeypatch.setattr(planner, "build_plan", lambda *given: every_plan(*given)[0])
    trunk = list(range(12))
    rows = [[*trunk, 20], trunk, [30, 31], trunk, [*trunk[:8], 21, 22], trunk, trunk]
    scene = decode_scene(rows, [200, 192, 17, 70, 150, 192, 128], device)
    scene.check()
    assert scene.plan().stats.loaded < scene.plan(share=False).stats.loaded
    scene.check(scene.plan(share=False))


@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_the_unused_tail_of_a_block_is_never_read(device, filler):
    scene = decode_scene([[0, 1, 2, 3]], [13], device, heads=(1, 1), block_size=4)
    scene.q.zero_()
    scene.v[:4] = torch.arange(16).view(4, 4, 1, 1)
    scene.k[3, 1:] = scene.v[3, 1:] = 0
    zeroed, _ = scene.run()
    scene.k[3, 1:] = scene.v[3, 1:] = filler
    out, lse = scene.run()
    assert torch.equal(out, zeroed)
    assert (out == 6).all()
    assert lse.item() == pytest.approx(math.log(13))


@pytest.mark.parametrize("lengths", [[5, 17, 1, 0], [0, 0, 0, 0]])
def test_empty_rows_give_zero_and_minus_infinity(device, lengths):
    out, lse = decode_scene([[0], [1, 2], [3], [4]], lengths, device).check()
    empty = torch.tensor(lengths) == 0
    assert (out[empty] == 0).all()
    assert (lse[empty] == -math.inf).all()


def test_an_empty_batch_gives_empty_results(device):
    scene = decode_scene([], [], device)
    out, lse = scene.run(scene.plan(block_table=[], seq_lens=[]))
    assert (out.shape, lse.shape) == ((0, 8, 64), (0, 8))


@pytest.mark.parametrize("heads", [(28, 4), (24, 4), (10, 2), (64, 4), (130, 1)], ids=str)
def test_any_ratio_of_heads(device, heads):
    scene = tree_scene("1,5_96,7", device, heads=heads, dim=128)
    scene.check()
    scene.v[:] = torch.arange(heads[1]).view(-1, 1)
    expected = (torch.arange(heads[0]) // (heads[0] // heads[1])).view(-1, 1).to(scene.q)
    assert_close(scene.run()[0], expected.expand_as(scene.q))


@pytest.mark.parametrize("dim", [20, 72, 80, 96, 256])
@pytest.mark.parametrize("length", [19, 700])
def test_any_head_size_stays_inside_its_output(device, dim, length):
    scene = tree_scene(f"1_{length}", device, heads=(4, 2), dim=dim)
    scene.q.zero_()
    scene.v[:] = torch.arange(dim)
    guarded = torch.full((3, 6, dim + 16), -5.0).to(scene.q)
    window = guarded[1:2, 1:5, 8:-8]
    assert scene.run(out=window)[0] is window
    assert (window == torch.arange(dim, device=device)).all()
    assert (guarded == -5).sum() == guarded.numel() - window.numel()


def test_a_query_sliced_from_packed_qkv_gives_the_same_bits(device):
    scene = tree_scene("1,3_64,9", device, heads=(4, 2))
    dense, _ = scene.check()
    scene.q = torch.cat([scene.q, scene.q * torch.nan], dim=1)[:, :4]
    assert torch.equal(scene.run()[0], dense)


def test_the_output_may_be_the_query(device):
    scene = tree_scene("1,3_640,9", device)
    expected, _ = scene.check()
    assert torch.equal(scene.run(out=scene.q)[0], expected)


LAYOUTS = {
    "halves-of-a-block": lambda k, v: torch.stack([k, v], 1).unbind(1),
    "halves-of-a-head-major-vector": lambda k, v: (
        torch.cat([k, v], 3).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, 3)
    ),
    "transposed-v": lambda k, v: (k, v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)),
    "unaligned": lambda k, v: (torch.cat([k, k], 3)[..., 1:65].copy_(k), v),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_cache_strides(device, layout):
    scene = decode_scene([[3, 1], [3, 0]], [20, 32], device)
    dense, _ = scene.check()
    scene.k, scene.v = layout(scene.k, scene.v)
    assert_close(scene.check()[0], dense)


def test_offsets_past_two_to_the_31(device):
    """The tensors are 4 GiB, but only the pages in use are ever touched."""
    storage = torch.UntypedStorage(2 * 131073 * 16 * 8 * 128, device=device)
    cache = torch.tensor([], dtype=torch.float16, device=device).set_(storage).view(-1, 16, 8, 128)
    cache[0], cache[131072] = 1, 7
    q = cache[::131072, 0]
    plan = kg.plan(
        [[0], [131072]],
        [1, 1],
        num_q_heads=8,
        num_kv_heads=8,
        head_dim=128,
        block_size=8,
        device=device,
    )
    out = kg.attention(q, cache[:, :8], cache[:, :8], plan, out=cache[::131072, 8].zero_())
    assert (out[0] == 1).all()
    assert (out[1] == 7).all()
    assert (cache[0] == 1).all()


def test_a_short_suffix_keeps_its_weight(device):
    scene = decode_scene([[0, 1, 2, 3], [0, 1, 2, 4]], [4, 4], device, block_size=1)
    scene.q.zero_()
    scene.v[:3], scene.v[3:] = 0, 4
    out, lse = scene.run()
    assert (out == 1).all()
    assert_close(lse, torch.full_like(lse, math.log(4)))


@pytest.mark.parametrize("shared", [512, 4096])
def test_split_tiles_merge_under_grouped_heads(device, shared):
    trunk = list(range(shared // 16))
    rows = [[*trunk, 300], [*trunk, 301, 302], [*trunk, *range(303, 322)]]
    decode_scene(rows, [shared + 1, shared + 17, shared + 300], device, heads=(10, 2)).check()


@pytest.mark.parametrize("scale", [0.3, 40.0, -0.2, 0])
def test_any_scale(device, scale):
    scene = tree_scene("1,3_200,21", device)
    out, lse = scene.run(scale=scale)
    exact = exact_attention(scene.q, scene.k, scene.v, scene.table, scene.lengths, scale)
    assert relative_error(out, exact[0]) < 5e-4
    assert_close(lse.double(), exact[1], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("tensor", ["q", "k", "v"])
@pytest.mark.parametrize("shared", [64, 1024])
def test_nan_reaches_its_own_row_and_no_other(device, tensor, shared):
    scene = tree_scene(f"1,6_{shared},40", device)
    before, _ = scene.check()
    own = 2 if tensor == "q" else scene.table[2, shared // 16 + 1]
    getattr(scene, tensor)[own, :] = torch.nan
    after, _ = scene.run()
    assert after[2].isnan().all()
    others = np.delete(np.arange(6), 2)
    assert torch.equal(after[others], before[others])


def test_a_plan_outlives_changes_to_its_table_and_repeats_its_bits(device):
    scene = tree_scene("1,4_640,30", device)
    plan = scene.plan()
    first, _ = scene.check(plan)
    scene.table[:], scene.lengths[:] = -1, 0
    assert torch.equal(scene.run(plan)[0], first)


def test_no_gradient_is_recorded_unless_autograd_is_on(device):
    scene = tree_scene("1,2_64,5", device)
    scene.q.requires_grad_()
    with torch.no_grad():
        assert not scene.run()[0].requires_grad
    with torch.inference_mode():
        scene.check()


def test_the_reference_follows_a_plan_made_for_the_kernels(device, monkeypatch):
    scene = tree_scene("1,2,40_640,64,30", device)
    plan = scene.plan()
    monkeypatch.setenv("KVGROVE_BACKEND", "torch")
    scene.check(plan)


@pytest.mark.parametrize("scale", [1.0, -1.0])
@pytest.mark.parametrize(("key", "expected"), [(math.nan, math.nan), (-math.inf, 1.0)])
def test_a_lone_last_token_that_is_not_finite_is_not_glossed_over(device, scale, key, expected):
    scene = decode_scene([[0, 1, 2, 3, 4], [0, 1, 2, 3, 5]], [65, 65], device)
    scene.q[:], scene.k[:], scene.v[:] = scale, -0.5, 1
    scene.k[4] = key
    with torch.autocast(device.type, torch.bfloat16):
        out, _ = scene.run(scale=scale)
    assert_close(out[0], torch.full_like(out[0], expected), equal_nan=True)
    assert (out[1] == 1).all()
