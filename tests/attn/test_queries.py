"""Ragged queries, windows, caps, sinks, FP8 and MLA, on cases whose answers are known."""

import math
from functools import partial

import pytest
import torch

import kvgrove as kg
from kvgrove.attn import planner
from tests.attn.scenes import Model, make_scene, samples

E4M3 = torch.float8_e4m3fn
pytestmark = pytest.mark.usefixtures("small_gpu")


def counting_scene(lengths, query_lens, device, **model):
    """Rows of one run of blocks. q is 0 and V is the position, so outputs are mean positions."""
    scene = make_scene([range(40)] * len(lengths), lengths, query_lens, device, **model)
    scene.q.zero_()
    positions = torch.arange(41 * 16.0, device=device).view(41, 16, 1, 1)
    scene.v = (scene.v.float() * 0 + positions).to(scene.v.dtype)
    return scene


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, lambda position, length: range(position + 1)),
        ({"causal": False}, lambda position, length: range(length)),
        ({"window": 1}, lambda position, length: range(position, position + 1)),
        ({"window": 70}, lambda position, length: range(max(position - 69, 0), position + 1)),
        ({"window": 70, "causal": False}, lambda at, length: range(max(at - 69, 0), length)),
    ],
    ids=["causal", "both-ways", "window-of-1", "window", "window-both-ways"],
)
def test_queries_inside_blocks_that_other_rows_share(device, options, keys):
    lengths, query_lens = [200, 130, 64, 190, 20], [1, 5, 3, 0, 20]
    out, lse = counting_scene(lengths, query_lens, device, **options).run()
    seen = [
        keys(position, length)
        for length, count in zip(lengths, query_lens, strict=True)
        for position in range(length - count, length)
    ]
    assert out[:, 0, 0].tolist() == [sum(each) / len(each) for each in seen]
    assert lse[:, 0].tolist() == pytest.approx([math.log(len(each)) for each in seen], abs=1e-5)


def test_without_causality_queries_may_outnumber_the_keys(device):
    out, _ = counting_scene([3], [20], device, causal=False).run()
    assert (out == 1).all()


@pytest.fixture
def full_q_tiles(monkeypatch):
    """A GPU may be quicker over a tiny batch in smaller tiles, each of which reads the prefix."""
    monkeypatch.setattr(planner, "build_plan", partial(planner.build_plan, candidate=0))


@pytest.mark.parametrize(
    "model",
    [Model(), Model(window=600), Model(deterministic=True), Model((16, 1), 576, rope=64)],
    ids=["plain", "window", "deterministic", "mla"],
)
def test_sharing_stays_on(device, full_q_tiles, model):
    stats = make_scene(*samples(1024, [3, 20, 9, 30]), [1, 1, 1, 1], device, model).plan().stats
    assert stats.distinct <= stats.loaded < stats.attended / 2


def test_several_queries_a_row_share_too(device, full_q_tiles):
    stats = make_scene(*samples(1024, [3, 20, 9, 30]), [3, 4, 1, 8], device).plan().stats
    assert stats.loaded == stats.distinct == 1024 + 62


def test_a_window_reads_only_itself(device):
    """vLLM puts block 0 behind a window, where equal ids are no sign of sharing."""
    rows = [[0] * 30 + [1, 2, 3, 4], [0] * 30 + [5, 6, 7, 8]]
    scene = make_scene(rows, [540, 540], 1, device, window=50)
    scene.table[:, :30] = 0
    assert scene.k[0].isnan().all()
    assert scene.plan().stats.loaded == 100
    scene.check()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "model", [Model((2, 1)), Model((20, 1), 576, rope=64)], ids=["plain", "mla"]
)
def test_a_bad_token_reaches_just_the_queries_that_see_it(device, poison, model):
    scene = make_scene([range(5), [5]], [70, 9], [8, 1], device, model, window=3)
    before, _ = scene.run()
    scene.v[4, 0] = poison  # position 64, which queries 2 to 4 see
    after, _ = scene.run()
    sees = torch.arange(9).ge(2) & torch.arange(9).lt(5)
    assert not after[sees].isfinite().any()
    torch.testing.assert_close(after[~sees], before[~sees])


@pytest.mark.parametrize("softcap", [0.01, 1.0, 50.0, 1e6])
def test_a_soft_cap_of_any_size(device, softcap):
    make_scene([range(5)], [70], 2, device, softcap=softcap, dtype=torch.float32).check()


def test_a_sink_takes_its_weight_once_however_the_row_is_split(device):
    scene = counting_scene([601, 0], 1, device)
    sinks = torch.tensor([math.log(601), -math.inf] * 4, device=device)
    out, lse = scene.run(sinks=sinks)
    assert out[:, :2, 0].tolist() == [[150, 300], [0, 0]]
    assert lse[0, :2].tolist() == pytest.approx([math.log(1202), math.log(601)])
    assert lse[1].tolist() == pytest.approx(sinks.tolist())


@pytest.mark.parametrize("fp8", [E4M3, torch.float8_e5m2])
def test_every_form_of_an_fp8_scale(device, fp8):
    scene = make_scene(*samples(512, [3, 20]), 1, device, fp8=fp8)
    scene.options = {"k_scale": 0.5, "v_scale": 3.0}
    expected, _ = scene.check()
    for form in (
        lambda x: torch.tensor(x),
        lambda x: torch.tensor([x], device=device),
        lambda x: torch.tensor([x, 9, x, 9], device=device)[::2],
    ):
        assert torch.equal(scene.run(k_scale=form(0.5), v_scale=form(3.0))[0], expected)
    scene.options = {"k_scale": torch.tensor([0.5, 2.0], device=device)}
    scene.options["v_scale"] = scene.options["k_scale"].flip(0)
    scene.check()


def test_nan_bytes_in_the_unused_tail_of_an_fp8_block(device):
    k, v = torch.full((2, 4, 4, 1, 64), 0x7F, dtype=torch.uint8, device=device).view(E4M3)
    tokens = torch.arange(13.0, device=device)[:, None, None].expand(13, 1, 64).half()
    ones = torch.ones((), device=device)
    slots = torch.arange(13, device=device)
    kg.cache_ops.reshape_and_cache_flash(tokens, tokens, k, v, slots, "fp8", ones, ones)
    shape = {"num_q_heads": 1, "num_kv_heads": 1, "head_dim": 64, "block_size": 4}
    plan = kg.plan([range(4)], [13], **shape, device=device)
    out, lse = kg.attention(tokens[:1], k, v, plan, return_lse=True)
    assert (out == 6).all()
    assert lse.item() == pytest.approx(2.5649, abs=1e-4)


@pytest.mark.parametrize(("latent", "rope"), [(512, 64), (256, 64), (512, 0), (24, 8)])
def test_mla_takes_two_tensors_or_two_views(device, latent, rope):
    model = Model((16, 1), latent + rope, rope=rope)
    scene = make_scene(*samples(128, [3, 20]), [1, 2], device, model)
    views, _ = scene.check()
    parts = [*scene.q.split([latent, rope], -1), *scene.k[:, :, 0].split([latent, rope], -1)]
    apart = kg.mla_attention(*map(torch.Tensor.contiguous, parts), scene.plan(), model.dim**-0.5)
    assert torch.equal(apart, views)


def test_mla_offsets_past_two_to_the_31(device):
    block = 3_728_271 // 16 + 1
    cache = torch.empty_strided((block + 1, 16, 576), (16 * 576, 576, 1), dtype=E4M3, device=device)
    cache[block] = 7
    shape = {"num_q_heads": 4, "num_kv_heads": 1, "head_dim": 576, "block_size": 16}
    plan = kg.plan([[block]], [16], **shape, device=device)
    q = torch.zeros(1, 4, 576, dtype=torch.float16, device=device)
    out = kg.mla_attention(*q.split([512, 64], -1), *cache.split([512, 64], -1), plan, 0.1)
    assert (out == 7).all()
