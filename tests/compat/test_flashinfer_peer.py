"""The same calls to kvgrove and to FlashInfer, where it is installed.

FlashInfer takes minutes to compile each combination of dtype, head size and options: use few.
"""

from functools import partial

import pytest
import torch

from kvgrove.compat import flashinfer as ours
from tests.cache.layouts import assert_same_bits, random
from tests.compat import ragged
from tests.compat.ragged import OTHERS, SHARING, Cascade, Decode, Mla, Prefill

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

DEVICE = "cuda"
WINDOW_AND_CAP = {"window_left": 40, "logits_soft_cap": 2.0}


@pytest.fixture
def libraries():
    return ours, pytest.importorskip("flashinfer")


def assert_alike(got, expected):
    """Each library rounds its weights and its output to the dtype of the first result."""
    tolerance = 4 * torch.finfo(expected[0].dtype).eps
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("kind", "backend", "layout", "dtype", "options"),
    [
        (Decode, "fa2", "NHD", torch.float16, {}),
        (Decode, "fa2", "HND", torch.bfloat16, {"sm_scale": 0.05}),
        (Decode, "fa2", "NHD", torch.float16, WINDOW_AND_CAP),
        (Prefill, "fa2", "NHD", torch.float16, {}),
        (Prefill, "fa2", "HND", torch.bfloat16, {"causal": True}),
        (Prefill, "fa2", "NHD", torch.float16, {"causal": True, **WINDOW_AND_CAP}),
        (Prefill, "fa3", "NHD", torch.float16, {"causal": True}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_decode_and_prefill(libraries, kind, backend, layout, dtype, options):
    if backend == "fa3" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("fa3 needs Hopper")
    requests = SHARING.with_queries(1) if kind is Decode else SHARING
    q, kv = ragged.data(requests, DEVICE, 128, dtype)
    kv = kv if layout == "NHD" else kv.transpose(2, 3).contiguous()

    def results(library):
        driver = kind(library, DEVICE, layout, dim=128, backend=backend)
        wrapper = driver.plan(requests, q_data_type=dtype, **options)
        return wrapper.run(q, kv, return_lse=True)

    assert_alike(*map(results, libraries))


def test_decode_with_scales_in_a_graph(libraries):
    first, second = SHARING.with_queries(1), OTHERS.with_queries(1)
    q, kv = ragged.data(first, DEVICE, 128)

    def results(library):
        fixed = ragged.buffers(first, DEVICE)
        driver = Decode(library, DEVICE, fixed=fixed, dim=128, backend="fa2")
        scales = {"q_scale": 2.0, "k_scale": 0.25, "v_scale": 0.5}
        run = partial(driver.plan(first).run, q, kv, return_lse=True, **scales)
        run()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            state = run()
        driver.plan(second)
        graph.replay()
        return *(each.clone() for each in state), *fixed[1:]

    assert_alike(*map(results, libraries))


@pytest.mark.parametrize("last_shared_page", [16, 5])
def test_cascade(libraries, monkeypatch, last_shared_page):
    theirs = libraries[1]
    fa2 = partial(theirs.BatchPrefillWithPagedKVCacheWrapper, backend="fa2")
    monkeypatch.setattr(theirs.cascade, "BatchPrefillWithPagedKVCacheWrapper", fa2)
    levels = ragged.cascade(last_shared_page)
    q, kv = ragged.data(levels[0], DEVICE, 128)

    def results(library):
        return [Cascade(library, DEVICE, dim=128).plan(levels, causal=True).run(q, kv)]

    assert_alike(*map(results, libraries))


@pytest.mark.parametrize("requests", [SHARING.with_queries(1), SHARING], ids=["decode", "prefill"])
def test_mla(libraries, requests):
    q, cache = ragged.mla_data(requests, DEVICE, 512, 64)
    parts = [part.contiguous() for part in (*q, *cache)]

    def results(library):
        wrapper = Mla(library, DEVICE, backend="fa2").plan(requests, 512, 64)
        return wrapper.run(*parts, return_lse=True)

    assert_alike(*map(results, libraries))


def test_merges(libraries):
    v = random(5, 3, 4, 128, device=DEVICE)
    s = 3 * random(5, 3, 4, dtype=torch.float32, device=DEVICE, seed=1)
    mask = torch.arange(5, device=DEVICE) % 2 == 0

    def results(library):
        a, b, c = ((v[:, i].contiguous(), s[:, i].contiguous()) for i in range(3))
        merged = library.merge_state(*a, *b)
        library.merge_state_in_place(*a, *c)
        library.merge_state_in_place(*b, *c, mask)
        return *merged, *a, *b, *library.merge_states(v, s)

    assert_alike(*map(results, libraries))


def test_page_functions(libraries):
    qo_indptr, indptr, indices, last = OTHERS.arrays(DEVICE)
    count = sum(OTHERS.queries)
    key, value = random(2, count, ragged.KV_HEADS, 128, device=DEVICE, seed=2)
    latent, rotary = (random(count, width, device=DEVICE) for width in (512, 64))

    def results(library):
        _, kv = ragged.data(OTHERS, DEVICE, 128)
        mla = [part.contiguous() for part in ragged.mla_data(OTHERS, DEVICE, 512, 64)[1]]
        lengths = library.get_seq_lens(indptr, last, ragged.PAGE_SIZE)
        at = library.get_batch_indices_positions(qo_indptr, lengths, count)
        library.append_paged_kv_cache(key, value, *at, kv, indices, indptr, last)
        library.append_paged_mla_kv_cache(latent, rotary, *at, *mla, indices, indptr, last)
        return lengths, *at, kv, *mla

    assert_same_bits(*map(results, libraries))
