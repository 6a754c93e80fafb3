"""Hopper's CUDA kernel. Without such a GPU it is compiled, and Triton's kernel runs its plans."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgrove.attn import planner
from kvgrove.attn.backends import tile_configs
from kvgrove.attn.plan.plan import unwrap
from kvgrove.attn.plan.spec import NO_WINDOW, HeadShape, PlanOptions, PlanSpec
from kvgrove.attn.planning.capacity import Capacity, fixed_layout
from kvgrove.bench.reference import relative_error
from kvgrove.runtime import gpu as gpus
from tests.attn.scenes import TOLERANCE, Model, make_scene, samples
from tests.attn.strategies import any_candidate, ragged_batches

if sys.platform != "linux":
    pytest.skip("needs NVRTC", allow_module_level=True)

from kvgrove.attn.backends.hopper import backend, compile
from kvgrove.attn.backends.triton import launch
from kvgrove.runtime import driver, nvrtc

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
SMALL_HOPPER = gpus.Gpu(6, 228 * 1024, 90, hopper=True)  # whose CTAs get many items
USUAL = {
    "llama": Model((32, 8), 128, dtype=BF16),
    "mla": Model((128, 1), 576, 64, rope=64),
    "gemma-4": Model((16, 2), 512, 64, dtype=BF16),
}
MODELS = USUAL | {
    "fp8": Model((8, 2), 128, 32, fp8=E4M3),
    "one-head-a-group": Model((2, 2), 80, block_size=8, causal=False),
    "seven-a-group": Model((7, 1), 64, block_size=24, window=150, sinks=True),
    "more-heads-than-rows": Model((130, 1), 32, block_size=128),
    "gemma": Model((4, 2), 256, dtype=BF16, window=70, softcap=2.0),
    "narrow-values": Model((3, 1), 192, dtype=BF16, v_dim=128, fp8=E5M2),
    "wide-values": Model(dim=40, v_dim=200),
    "mla-odd": Model((20, 1), 320, dtype=BF16, rope=32, fp8=E4M3, window=200, sinks=True),
    "one-wide-head": Model((70, 1), 320, 16, BF16, v_dim=400, fp8=E4M3, window=200, softcap=9.0),
    "wide-keys": Model((6, 2), 512, 8, v_dim=128, sinks=True, deterministic=True),
    "wide-deterministic": Model((4, 2), 256, dtype=BF16, fp8=E4M3, deterministic=True),
    "deterministic": Model(fp8=E4M3, softcap=30.0, sinks=True, window=900, deterministic=True),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture
def device(kernels, monkeypatch):
    """Plans are made for Hopper's kernel, whether or not it can run."""
    monkeypatch.setattr(planner, "describe_gpu", lambda _: SMALL_HOPPER)
    if kernels.type == "cuda" and not gpus.describe_gpu(kernels).hopper:
        monkeypatch.setattr(backend, "supports", lambda *_: False)
    return kernels


@pytest.fixture
def gpu(device, monkeypatch):
    """Only Hopper's kernel may run."""
    if not gpus.describe_gpu(device).hopper:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delattr(launch, "TritonLaunch")
    return device


def variant_for(model):
    heads = HeadShape(*model.heads, model.dim, model.block_size)
    options = PlanOptions(model.window or NO_WINDOW, model.causal, model.deterministic)
    spec = PlanSpec(heads, options, *tile_configs(heads, options, SMALL_HOPPER))
    widths = (model.dim - (model.rope or 0), model.rope or model.v_dim or model.dim)
    sinks = model.dtype if model.sinks else None
    stored = model.fp8 or model.dtype
    mla, capped = bool(model.rope), bool(model.softcap)
    return compile.Variant(spec, model.dtype, stored, mla, widths, capped, sinks)


@every_model
def test_it_compiles_and_fits_with_its_products_asynchronous(model):
    variant = variant_for(model)
    report = compile.build(variant).report
    (attending,) = (part for part in report.split("Compiling entry") if "attend_items" in part)
    assert "Used 168 registers" in attending  # which its warpgroups then trade
    assert not re.search("warning|Performance Loss", report), report
    constants = compile.constants(variant)
    # A lone stage still overlaps loads with products, if one's K is free while its V is in use.
    assert constants["STAGES"] >= (1 if constants["WIDE"] and not variant.mla else 2)
    if model in USUAL.values():
        assert " 0 bytes spill stores" in attending


def test_a_fault_in_the_source_is_reported(tmp_path):
    (tmp_path / "bad.cu").write_text("int x = missing;")
    with pytest.raises(RuntimeError, match=r'(?s)compile bad\.cu.*"missing" is undefined'):
        nvrtc.compile_source(tmp_path / "bad.cu", {}, "sm_90a")


def test_a_binary_is_kept_on_disk_until_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    main, header = tmp_path / "main.cu", tmp_path / "size.cuh"
    main.write_text('#include "size.cuh"\n__global__ void fill(int* at) { *at = SIZE; }')
    header.write_text("constexpr int SIZE = 1;")
    first = nvrtc.compile_source(main, {}, "sm_90a")
    header.write_text("constexpr int SIZE = 2;")
    assert nvrtc.compile_source(main, {}, "sm_90a").cubin != first.cubin
    header.write_text("constexpr int SIZE = 1;")
    monkeypatch.delattr(nvrtc, "_compile")
    assert nvrtc.compile_source(main, {}, "sm_90a") == first


def test_a_planner_too_large_for_its_short_kv_tiles_takes_longer_ones():
    heads, capacity = HeadShape(32, 8, 128, 16), Capacity(1024, 2**22, 1024)
    spec = planner._fixed_spec(heads, PlanOptions(), capacity, SMALL_HOPPER)
    assert fixed_layout(spec, capacity, SMALL_HOPPER).words <= planner.MAX_PLAN_WORDS


def test_a_deterministic_planner_never_changes_kernel(monkeypatch):
    monkeypatch.setattr(planner, "MAX_PLAN_WORDS", 0)
    heads, options = HeadShape(40, 8, 128, 16), PlanOptions(deterministic=True)
    assert planner._fixed_spec(heads, options, Capacity(8, 64, 8), SMALL_HOPPER).config.hopper


@pytest.mark.parametrize(
    ("version", "newest", "known"),
    [
        ((12, 4), 13, False),
        ((12, 6), 12, True),
        ((13, 1), 13, True),
        ((13, 0), 12, False),
        ((14, 0), 14, False),
    ],
)
def test_it_gives_way_under_other_compilers(monkeypatch, version, newest, known):
    monkeypatch.setattr(driver, "newest_cuda", lambda: newest)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("KVGROVE_HOPPER", raising=False)
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", lambda: (0, *version))
    assert gpus._can_compile_cuda() == known
    monkeypatch.setenv("KVGROVE_HOPPER", "0")
    assert not gpus._can_compile_cuda()


@pytest.mark.parametrize(
    "model",
    [
        Model((7, 1), 32, window=50, sinks=True, dtype=torch.float32),
        Model((2, 2), 32, 8, v_dim=20, deterministic=True),
        Model((20, 1), 320, rope=0),
    ],
)
@settings(max_examples=3)
@given(data=st.data(), seed=st.integers(0, 99), on_device=st.booleans())
def test_layers_that_it_cannot_take_follow_its_plans_in_slices(
    device, model, data, seed, on_device
):
    scene = make_scene(*data.draw(ragged_batches(model, 30, max_rows=4)), device, model)
    with any_candidate(seed):
        plan = scene.plan(on_device)
    assert unwrap(plan).spec.config.hopper
    scene.check(plan)


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_heads_of_512_are_planned_for_it_whichever_kernel_runs(device, kv_heads, dtype):
    scene = make_scene(
        *samples(64, [3, 20]), [2, 1], device, Model((4, kv_heads), 512, dtype=dtype)
    )
    plan = scene.plan()
    assert unwrap(plan).spec.config.hopper
    scene.check(plan)


def test_a_query_tile_of_128_rows_is_planned_alike_on_the_host_and_the_device(device):
    scene = make_scene(*samples(64, [1] * 130), 1, device, heads=(1, 1), dim=32)
    assert scene.plan(on_device=True).stats.loaded == 2 * 64 + 130
    scene.check(scene.plan(on_device=True))


@pytest.mark.gpu
@every_model
@settings(max_examples=25)
@given(data=st.data(), seed=st.integers(0, 99), way=st.sampled_from(["host", "fixed", "device"]))
def test_random_batches(gpu, model, data, seed, way):
    growth = data.draw(st.sampled_from([60, 400, 3000]))
    batch = data.draw(ragged_batches(model, 150, max_rows=20, max_growth=growth))
    scene = make_scene(*batch, gpu, model)
    with any_candidate(seed):
        indices = scene.indices(on_device=way == "device")
        plan = scene.plan() if way == "host" else scene.planner().plan(*indices)
    scene.check(plan)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*USUAL, "seven-a-group", "gemma", "deterministic"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_poisoned_row_changes_no_bit_of_the_others_even_in_place(gpu, name, poison):
    model = replace(MODELS[name], fp8=None)
    rows, lengths = samples(768, [1 + 7 * row % 90 for row in range(150)], model.block_size)
    scene = make_scene(rows, lengths, 1, gpu, model)
    plan = scene.plan()
    expected, expected_lse = scene.check(plan)

    healthy = torch.ones(len(rows), dtype=torch.bool)
    for row in (3, 80, 149):
        column, token = divmod(lengths[row] - 1, model.block_size)
        scene.v[rows[row][column], token, :, -1] = poison
        healthy[row] = False
    out, lse = scene.run(plan, out=scene.q[..., : expected.shape[2]])
    assert torch.equal(out[healthy], expected[healthy])
    assert torch.equal(lse[healthy], expected_lse[healthy])
    assert not out[~healthy].isfinite().all(2).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*USUAL, "fp8", "gemma", "one-wide-head", "deterministic"])
@pytest.mark.parametrize("cache", ["k", "v"])
def test_a_nan_in_a_prompt_changes_no_bit_of_the_queries_before_it(gpu, name, cache):
    model = MODELS[name]
    scene = make_scene([range(1280 // model.block_size)], [1200], [300], gpu, model)
    plan = scene.plan()
    expected, expected_lse = scene.check(plan)
    getattr(scene, cache)[divmod(1105, model.block_size)] = torch.nan
    out, lse = scene.run(plan)
    assert torch.equal(out[:205], expected[:205])
    assert torch.equal(lse[:205], expected_lse[:205])
    assert out[205:270].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*USUAL, "fp8", "gemma"])
@pytest.mark.parametrize("slope", [-0.1, 0.01, 0.1])
def test_logits_that_climb_or_fall_along_the_row(gpu, name, slope):
    """The running maximum lags behind small rises, and must still follow large ones."""
    model = replace(MODELS[name], window=None, softcap=None, fp8=None)
    scene = make_scene([range(1024 // model.block_size)], [1024], [40], gpu, model)
    ramp = slope * torch.arange(1024, device=gpu).view(-1, model.block_size, 1)
    scene.q[..., -1], scene.k[: len(ramp), ..., -1] = model.dim**0.5, ramp
    (out, lse), (exact, exact_lse) = scene.run(), scene.exact()
    assert relative_error(out, exact) <= TOLERANCE[model.dtype]
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["narrow-values", "mla-odd", "one-wide-head", "wide-deterministic"]
)
def test_bfloat16_queries_keep_their_range_beside_an_fp8_cache(gpu, name):
    scene = make_scene(*samples(256, [9, 70, 3]), 2, gpu, MODELS[name])
    scene.q[0] *= 2**-20
    scene.q[1] = 0
    expected = scene.check()
    for factor in (2.0**40, 2.0**-40):
        moved = replace(scene, q=scene.q * factor)
        results = moved.run(k_scale=scene.options["k_scale"] / factor)
        rescaled = results[0] * (factor if scene.model.rope else 1)  # MLA's one scale is V's too
        assert torch.equal(rescaled, expected[0])
        assert torch.equal(results[1], expected[1])


@pytest.mark.gpu
def test_a_cache_scale_that_is_nan_is_not_hidden(gpu):
    scene = make_scene(*samples(256, [9, 70]), 1, gpu, MODELS["narrow-values"])
    assert scene.run(k_scale=torch.tensor([torch.nan], device=gpu))[0].isnan().all()


@pytest.mark.gpu
def test_how_queries_and_outputs_are_laid_out_changes_no_bit(gpu):
    scene = make_scene(*samples(512, [5, 70, 200]), 2, gpu, MODELS["llama"])
    expected, _ = scene.check()
    odd, out = scene.q.new_empty(2, 6, 32, 129)[..., 1:]
    scene.q = odd.copy_(scene.q).detach()
    for target in (out, out, scene.q.requires_grad_()):
        out.detach().zero_()
        assert scene.run(out=target)[0] is target
        assert torch.equal(target, expected)


@pytest.mark.gpu
def test_an_item_late_in_a_long_work_list_is_retried(gpu):
    scene = make_scene([range(200)], [3200], [3200], gpu, Model((64, 2), 64))
    expected, _ = scene.run()
    scene.v[10, 5] = torch.nan  # the shortest tiles, which are run last, end around it
    out, _ = scene.run(out=scene.q)
    assert torch.equal(out[:165], expected[:165])
    assert out[165:].isnan().all()


@pytest.mark.gpu
def test_a_new_thread_can_replay_a_call(gpu):
    scene = make_scene(*samples(512, [5, 70]), 1, gpu, MODELS["llama"])
    plan = scene.plan()
    expected, _ = scene.check(plan)
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(scene.run, plan).result()[0], expected)


@pytest.mark.gpu
def test_what_the_driver_refuses_is_named(gpu):
    torch.zeros(1, device=gpu)
    with pytest.raises(
        RuntimeError, match=r"cuTensorMapEncodeTiled failed with CUDA_ERROR_INVALID"
    ):
        driver.tensor_map(1, 2, [64, 64], [128], [64, 8])
