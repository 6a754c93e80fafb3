import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kvgrove.compat import flashinfer
from tests.cache.layouts import random
from tests.compat import ragged
from tests.compat.ragged import OTHERS, SHARING, Cascade, Decode, Mla, Prefill, Requests

LN_2 = math.log(2)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DECODING = SHARING.with_queries(1)


def assert_near(got, exact):
    torch.testing.assert_close(got.double(), exact, atol=2e-3, rtol=2e-3)


def assert_state(got, exact):
    assert_near(got[0], exact[0])
    assert_near(got[1], exact[1] / LN_2)


@pytest.mark.parametrize(("layout", "each"), [("NHD", 1), ("HND", 3)])
def test_decode_finds_the_prefix_and_gives_a_base_2_lse(device, layout, each):
    requests = SHARING.with_queries(each)
    q, kv = ragged.data(requests, device)
    wrapper = Decode(flashinfer, device, layout).plan(requests, q_len_per_req=each)
    cache = kv if layout == "NHD" else kv.transpose(2, 3).contiguous().unbind(1)
    assert_state(wrapper.run(q, cache, return_lse=True), requests.exact(q, *kv.unbind(1)))
    stats = wrapper._last_plan()[0].stats
    assert stats.distinct == 80 + 3 + 7 + 32


@pytest.mark.parametrize(
    ("planned", "meant"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "sm_scale": 0.1, "disable_split_kv": True}, {"scale": 0.1}),
        ({"causal": True, "window_left": 0}, {"window": 1}),
        ({"window_left": 20, "logits_soft_cap": 2}, {"causal": False, "window": 21, "softcap": 2}),
    ],
)
def test_prefill(planned, meant):
    q, kv = ragged.data(SHARING, DEVICE)
    wrapper = Prefill(flashinfer, DEVICE).plan(SHARING, **planned)
    assert_state(wrapper.run_return_lse(q, kv), SHARING.exact(q, *kv.unbind(1), **meant))


@pytest.mark.parametrize(("kind", "requests"), [(Decode, DECODING), (Prefill, SHARING)])
def test_heads_of_512(device, kind, requests):
    q, kv = ragged.data(requests, device, dim=512)
    wrapper = kind(flashinfer, device, dim=512).plan(requests)
    exact = requests.exact(q, *kv.unbind(1), causal=False)
    assert_state(wrapper.run(q, kv, return_lse=True), exact)


@pytest.mark.parametrize("stored", [torch.float16, torch.float8_e4m3fn])
def test_scales_sinks_and_given_buffers(stored):
    q, kv = ragged.data(SHARING, "cpu")
    kv, sinks = kv.to(stored), torch.arange(4.0)
    wrapper = Prefill(flashinfer, "cpu").plan(SHARING, causal=True, kv_data_type=stored)
    out, lse = torch.empty_like(q), torch.empty(4, len(q))
    how = {"q_scale": 2, "k_scale": 0.25, "v_scale": 0.5, "lse_base": "ln", "lse_layout": "HN"}
    assert wrapper.run(q, kv, out=out, lse=lse, sinks=sinks, enable_pdl=True, **how) is out
    k, v = kv.float().unbind(1)
    exact_out, exact_lse = SHARING.exact(2 * q, k / 4, v / 2, sinks=sinks)
    assert_near(out, exact_out)
    assert_near(lse, exact_lse.T)


def test_a_request_with_no_pages_is_empty_and_seq_lens_overrules():
    q, kv = ragged.data(DECODING, "cpu")
    requests = Requests([[3], [], [4, 5], []], [9, 0, 20, 0], [1] * 4)
    _, indptr, indices, _ = requests.arrays("cpu")
    driver, padded = Decode(flashinfer, "cpu"), torch.tensor([9, 1, 4, 1])
    for seq_lens, lengths in ((None, [9, 0, 20, 0]), (torch.tensor([2, 0, 16, 0]), [2, 0, 16, 0])):
        driver.wrapper.begin_forward(indptr, indices, padded, *driver.geometry, seq_lens=seq_lens)
        exact = requests._replace(lengths=lengths).exact(q, *kv.unbind(1))
        assert_state(driver.wrapper.run(q, kv, return_lse=True), exact)


def test_decode_computes_nothing_but_attention(monkeypatch):
    class ViewsOnly(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view, op
            return op(*args, **kwargs or {})

    q, kv = ragged.data(DECODING, "cpu")
    wrapper = Decode(flashinfer, "cpu").plan(DECODING)
    monkeypatch.setattr(flashinfer._wrapper, "attention", lambda *_, **how: how)
    with ViewsOnly():
        assert not any(wrapper.run(q, kv).values())


def exact_cascade(levels, q, kv, causal, **options):
    states = [
        level.exact(q, *kv.unbind(1), causal=causal and level is levels[-1], **options)
        for level in levels
    ]
    outs, lses = map(torch.stack, zip(*states, strict=True))
    return (lses.softmax(0).nan_to_num()[..., None] * outs).sum(0)


@pytest.mark.parametrize(
    ("change", "plans"), [("none", 1), ("part of a page", 3), ("no tree", 3), ("window", 3)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_a_cascade_runs_as_one_batch_where_that_is_the_same(change, plans, causal):
    levels = ragged.cascade(5 if change == "part of a page" else 16)
    if change == "no tree":
        levels[1] = levels[1]._replace(queries=[3, 7])
    planned, meant = ({"window_left": 9}, {"window": 10}) if change == "window" else ({}, {})
    q, kv = ragged.data(levels[0], DEVICE)
    wrapper = Cascade(flashinfer, DEVICE).plan(levels, causal=causal, **planned)
    assert_near(wrapper.run(q, kv), exact_cascade(levels, q, kv, causal, **meant))
    assert len(wrapper._in_use) == plans


@st.composite
def cascades(draw):
    """Three levels of full pages over six queries. Groups may have no queries, or no pages."""
    levels, cuts = [], []
    for _ in range(3):
        cuts = sorted(
            draw(st.sampled_from([cuts, []])) + draw(st.lists(st.integers(0, 6), max_size=2))
        )
        queries = [end - start for start, end in pairwise([0, *cuts, 6])]
        pages = [draw(st.lists(st.integers(0, 9), max_size=2)) for _ in queries]
        levels.append(Requests(pages, [16 * len(row) for row in pages], queries))
    return levels


@settings(max_examples=40)
@given(cascades(), st.booleans())
def test_any_cascade_is_the_merge_of_its_levels(levels, causal):
    q, kv = ragged.data(levels[0], "cpu")
    wrapper = Cascade(flashinfer, "cpu").plan(levels, causal=causal)
    assert_near(wrapper.run(q, kv), exact_cascade(levels, q, kv, causal))


def exact_mla(requests, q, cache):
    keys = torch.cat(cache, -1).unsqueeze(2)
    return requests.exact(torch.cat(q, -1), keys, cache[0].unsqueeze(2), 0.05)


def test_mla_in_both_of_its_forms():
    q, cache = ragged.mla_data(SHARING, DEVICE)
    wrapper = Mla(flashinfer, DEVICE).plan(SHARING)
    exact = exact_mla(SHARING, q, cache)
    assert_state(wrapper.run(*q, *cache, return_lse=True), exact)

    metadata = flashinfer.mla.MLAPlanMetadata.csr(*SHARING.arrays(DEVICE, whole_lengths=True))
    sizes = {"num_heads": 16, "head_dim_ckv": 32, "head_dim_kpe": 16, "page_size": 16}
    dtypes = {"q_data_type": torch.float16, "kv_data_type": torch.float16}
    wrapper.plan(metadata=metadata, causal=True, sm_scale=0.05, lse_mode="basee", **sizes, **dtypes)
    out, lse = wrapper.run(query=torch.cat(q, -1), kv_cache=cache, return_lse=True)
    assert_near(out, exact[0])
    assert_near(lse, exact[1])


@pytest.mark.parametrize("kind", [Decode, Prefill, Cascade, Mla])
def test_a_graph_follows_each_new_plan(kind):
    """With no GPU there is no graph, and this sees that one plan is rewritten in place."""
    device = torch.device(DEVICE)
    batches = [each.with_queries(1) if kind is Decode else each for each in (SHARING, OTHERS)]
    q, kv = (ragged.mla_data if kind is Mla else ragged.data)(batches[0], device)
    fixed, inputs = ragged.buffers(SHARING, device), (*q, *kv) if kind is Mla else (q, kv)
    if kind is Cascade:
        batches = [ragged.cascade(16), ragged.cascade(5)]
        q, fixed = q[:10], [ragged.buffers(level, device) for level in batches[0]]
        inputs = (q, kv)
    driver = kind(flashinfer, device, fixed=fixed)
    wrapper = driver.plan(batches[0])
    assert wrapper.is_cuda_graph_enabled
    parts = wrapper._levels if kind is Cascade else [wrapper]
    plans = [part._last_plan()[0] for part in parts]
    out = wrapper.run(*inputs)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = wrapper.run(*inputs)

    for batch in reversed(batches):
        driver.plan(batch)
        assert all(part._last_plan()[0] is plan for part, plan in zip(parts, plans, strict=True))
        if device.type == "cuda":
            graph.replay()
        else:
            out = wrapper.run(*inputs)
        if kind is Cascade:
            assert_near(out, exact_cascade(batch, q, kv, causal=False))
            continue
        exact = exact_mla(batch, q, kv) if kind is Mla else None
        assert_near(out, (exact or batch.exact(q, *kv.unbind(1), causal=False))[0])
        pages = batch.arrays(device)[2]
        assert torch.equal(fixed[2][: len(pages)], pages)


def test_a_graph_wrapper_refuses_what_does_not_fit_and_keeps_its_plan(monkeypatch):
    q, kv = ragged.data(OTHERS, "cpu")
    fixed = ragged.buffers(OTHERS, "cpu")
    driver = Prefill(flashinfer, "cpu", fixed=fixed)
    before = driver.plan(OTHERS).run(q, kv), fixed[2].clone()
    monkeypatch.setattr(flashinfer._wrapper, "_LEAST_GRAPH_PAGES", 0)
    for requests, options, problem in [
        (Requests([[1]], [3], [1]), {}, "qo_indptr must fit qo_indptr_buf"),
        (OTHERS._replace(pages=[[1] * 13] * 4), {}, "must fit paged_kv_indices_buf"),
        (OTHERS._replace(pages=[[1] * 13, [2], [3], [4]]), {}, "indices_buf of 52 entries"),
        (OTHERS, {"causal": True}, "fixed causal at False"),
        (SHARING, {}, "31 queries"),
    ]:
        with pytest.raises(ValueError, match=problem):
            driver.plan(requests, **options)
    assert all(map(torch.equal, before, (driver.wrapper.run(q, kv), fixed[2])))
    with pytest.raises(ValueError, match="needs paged_kv_indptr_buffer"):
        flashinfer.BatchDecodeWithPagedKVCacheWrapper(q, use_cuda_graph=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Decode, {"pos_encoding_mode": "ROPE_LLAMA"}),
        (Decode, {"window_right": 4}),
        (Decode, {"q_data_type": torch.float8_e4m3fn}),
        (Decode, {"o_data_type": "bfloat16"}),
        (Prefill, {"kv_data_type": torch.uint8}),
        (Prefill, {"custom_mask": torch.ones(5, dtype=torch.bool)}),
        (Prefill, {"prefix_len_ptr": torch.ones(4)}),
        (Prefill, {"window_left": -2}),
        (Cascade, {"pos_encoding_mode": "ALIBI"}),
    ],
)
def test_an_option_that_kvgrove_lacks_is_named(kind, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        kind(flashinfer, "cpu").plan(ragged.cascade(16) if kind is Cascade else SHARING, **options)


@pytest.mark.parametrize(
    ("index", "values", "problem"),
    [
        (0, [1, 3, 10, 30, 31], "qo_indptr must start at 0"),
        (0, [0, 3, 10, 31], r"qo_indptr must have shape \[5\]"),
        (1, [0, 6, 5, 14, 19], r"paged_kv_indptr\[2\] falls to 5"),
        (1, [0, 6, 7, 14, 20], "ends at 20, but paged_kv_indices has 19"),
        (3, [3, 7, 17, 16], r"paged_kv_last_page_len\[2\] must be between 0 and 16"),
    ],
)
def test_bad_arrays_are_named(index, values, problem):
    driver, arrays = Prefill(flashinfer, "cpu"), SHARING.arrays("cpu")
    arrays[index] = torch.tensor(values)
    with pytest.raises(ValueError, match=problem):
        driver.wrapper.plan(*arrays, *driver.geometry)


def test_a_bad_run_is_named_and_writes_nothing():
    q, kv = ragged.data(DECODING, "cpu")
    driver, out = Decode(flashinfer, "cpu"), torch.zeros_like(q)
    run = partial(driver.wrapper.run, out=out)
    with pytest.raises(ValueError, match=r"call plan\(\) before"):
        run(q, kv)
    driver.plan(DECODING, window_left=4)
    with pytest.raises(ValueError, match=r"q_data_type=torch\.float16, but run\(\) got torch\.bf"):
        run(q.bfloat16(), kv.bfloat16())
    for name, value in {"window_left": 5, "kv_cache_sf": kv, "lse": torch.zeros(3)}.items():
        with pytest.raises(ValueError, match=name):
            run(q, kv, **{name: value})
    with pytest.raises(TypeError, match="return_lsa"):
        run(q, kv, return_lsa=True)
    assert not out.any()
    assert run(q, kv, window_left=4).any()


def test_merges_are_in_base_2(device):
    """Three keys whose value is 0, and one whose value is 4, all with the logit 0."""
    v = torch.tensor([0.0, 4.0], device=device).half().view(1, 2, 1, 1).repeat(2, 1, 1, 8)
    s = torch.tensor([math.log2(3), 0], device=device).view(1, 2, 1).repeat(2, 1, 1)
    a, b = (v[:, 0], s[:, 0]), (v[:, 1], s[:, 1])
    for merged_v, merged_s in (flashinfer.merge_state(*a, *b), flashinfer.merge_states(v, s)):
        assert (merged_v == 1).all()
        assert merged_s.flatten().tolist() == pytest.approx([2, 2])
    flashinfer.merge_state_in_place(*a, *b, mask=torch.tensor([False, True], device=device))
    assert v[:, 0, 0, 0].tolist() == [0, 1]
    assert s[:, 0, 0].tolist() == pytest.approx([math.log2(3), 2])


def test_empty_states_add_nothing(device):
    v, s = random(2, 3, 2, 8, device=device), random(2, 3, 2, device=device).float()
    s[0], s[1, 1:], v[:, 1] = -math.inf, -math.inf, math.nan
    pair = flashinfer.merge_state(v[:, 0], s[:, 0], v[:, 1], s[:, 1])
    for merged_v, merged_s in (pair, flashinfer.merge_states(v, s)):
        assert torch.equal(merged_v, torch.stack([0 * v[1, 0], v[1, 0]]))
        torch.testing.assert_close(merged_s, s[:, 0])
    nothing = flashinfer.merge_states(v[:, :0], s[:, :0])
    assert not nothing[0].any()
    assert nothing[1].isneginf().all()


@pytest.mark.gpu
def test_with_graphs_and_only_the_pages_on_the_gpu_nothing_waits():
    q, kv = ragged.data(SHARING, "cuda")
    fixed = ragged.buffers(SHARING, "cuda")
    driver, arrays = Prefill(flashinfer, "cuda", fixed=fixed), SHARING.arrays("cpu")
    arrays[2] = arrays[2].cuda()
    try:
        for mode in ("default", "error"):  # the first pass compiles
            torch.cuda.set_sync_debug_mode(mode)
            driver.wrapper.plan(*arrays, *driver.geometry, causal=True)
            state = driver.wrapper.run(q, kv, return_lse=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_state(state, SHARING.exact(q, *kv.unbind(1)))
