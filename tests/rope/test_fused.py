import pytest
import torch

import kvgrove as kg
from tests.cache.layouts import assert_same_bits, lay_out, random, writer
from tests.rope.reference import assert_close, frequencies, rotated


@pytest.mark.parametrize(
    ("layout", "width", "neox", "normed", "kv_cache_dtype", "dtype"),
    [
        ("nhd", 96, True, "", "auto", torch.bfloat16),
        ("fused", 96, True, "qk", "fp8", torch.bfloat16),
        ("packed", 24, True, "qk", "auto", torch.float16),
        ("hnd", 40, False, "k", "fp8_e5m2", torch.float32),
        ("stacked", 48, False, "", "auto", torch.float16),
    ],
)
@pytest.mark.parametrize("mrope", [False, True])
def test_equals_norm_then_rope_then_write(
    device, layout, width, neox, normed, kv_cache_dtype, dtype, mrope
):
    sections = [width // 2 - 7, 3, 4] if mrope else None
    rope = kg.get_rope(96, width, 99, 10_000, neox, {"mrope_section": sections})
    positions = torch.arange(18, device=device).view(3, 6) * 100
    axes = [0] * (width // 2 - 7) + [1] * 3 + [2] * 4 if mrope else [0] * (width // 2)
    angles = positions.cpu()[axes].T * frequencies(width)
    qkv = random(6, 13, 96, dtype=dtype, device=device)
    (q, k, v), v_before = qkv.split([7, 3, 3], 1), qkv[:, 10:].clone()
    weights = {name: random(96, dtype=dtype, device=device, seed=ord(name)) for name in normed}

    def expect(name, x):
        if name in weights:
            x = torch.rms_norm(x.double(), [96], weights[name].double(), 0.01)
        return rotated(x, angles, neox)

    expected_q, expected_k = expect("q", q), expect("k", k)
    dense = torch.ones(2, 3, 4, 3, 96, device=device)
    dense = dense.to(dtype if kv_cache_dtype == "auto" else torch.uint8)
    caches, expected_caches = lay_out(layout, *dense), lay_out(layout, *dense)
    slots = torch.tensor([11, -1, 0, 5, 4], device=device)  # and the last token has none
    write = (slots, kv_cache_dtype, torch.tensor([0.3, 0.001, 2], device=device), 0.7)

    returned = kg.rope_and_cache(
        *(rope, positions if mrope else positions[0], q, k, v.flatten(1), *caches, *write),
        q_norm_weight=weights.get("q"),
        k_norm_weight=weights.get("k"),
        eps=0.01,
    )
    assert returned[0] is q
    assert returned[1] is k
    assert_close(q, expected_q)
    assert_close(k, expected_k)
    writer(layout)(k, v, *expected_caches, *write)
    assert_same_bits([*caches, v], [*expected_caches, v_before])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rope": None}, TypeError, "rope must come from get_rope"),
        ({"rope": kg.get_rope(4, 9)}, ValueError, "key_cache must hold heads of size 4, got 8"),
        ({"key": None}, TypeError, "key must be a torch.Tensor"),
        ({"key": torch.ones(2, 16)}, ValueError, r"key must have shape \[tokens, 8\]"),
        ({"positions": torch.ones(1, 2).long()}, ValueError, r"positions must have shape \[tokens"),
        ({"slot_mapping": [0, 4]}, ValueError, "below the cache's 4 slots"),
        ({"slot_mapping": [0, 1, 2]}, ValueError, "a row for each of 3 slots"),
        ({"k_norm_weight": torch.ones(4)}, ValueError, r"k_norm_weight must have shape \[8\]"),
        ({"eps": -1}, ValueError, "eps must be 0 or more"),
        ({"eps": torch.tensor(0.1)}, TypeError, "eps must be a number, got a tensor"),
        (dict.fromkeys(["key", "value"], torch.ones(2, 8)), ValueError, "not be the same memory"),
    ],
)
def test_bad_arguments_write_nothing(change, error, message):
    qkv, caches = torch.ones(3, 2, 8), torch.zeros(2, 1, 4, 1, 8)
    names = ("query", "key", "value", "key_cache", "value_cache")
    arguments = dict(zip(names, (*qkv, *caches), strict=True))
    arguments |= {"rope": kg.get_rope(8, 9), "positions": torch.arange(2), "slot_mapping": [0, 1]}
    with pytest.raises(error, match=message):
        kg.rope_and_cache(**arguments | change)
    assert (qkv == 1).all()
    assert not caches.any()
