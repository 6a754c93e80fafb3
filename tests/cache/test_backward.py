"""An op that writes to or reads from a cache runs forward, and raises in the backward pass."""

import pytest
import torch

import kvgrove as kg
from kvgrove.compat import flashinfer
from tests.cache.layouts import lay_out, random

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit")

ROPE = kg.get_rope(8, max_position=64)


def run(op, x, weight, kv):
    """Hands `x * weight` to `op`, and returns what that wrote."""
    ops, slots = kg.cache_ops, torch.arange(3, device=x.device)
    q, k, v = (rows := x * weight).unbind(1)
    table = (slots * 0, slots, slots[:1], slots[:2], slots[:1] + 3)
    match op:
        case "reshape_and_cache_flash":
            ops.reshape_and_cache_flash(k, v, *kv.unbind(1), slots)
        case "reshape_and_cache":
            caches = lay_out("packed", *kv.unbind(1))
            ops.reshape_and_cache(k, v, *caches, slots)
            return caches[1]
        case "concat_and_cache_mla":
            ops.concat_and_cache_mla(k[:, 0], v[:, 0], kv[:, 0].flatten(2), slots)
        case "gather_cached_kv":
            ops.gather_cached_kv(*kv[0], rows[:, :2], rows[:, 1:], slots)
        case "copy_blocks":
            ops.copy_blocks([rows], [], slots[None, :2])
            return rows
        case "swap_blocks":
            ops.swap_blocks(rows, kv[:, 0, :3], slots[None, :2])
        case "rope_and_cache":
            query, _ = kg.rope_and_cache(ROPE, slots, q, k, v, *kv.unbind(1), slots)
            return query
        case "rope_and_cache with a norm":
            tensors = (*x.clone().unbind(1), *kv.unbind(1))
            kg.rope_and_cache(ROPE, slots, *tensors, slots, k_norm_weight=weight)
        case "append_paged_kv_cache":
            flashinfer.append_paged_kv_cache(k, v, *table[:2], kv, *table[2:])
        case "append_paged_mla_kv_cache":
            caches = kv[:, 0].unbind(2)
            flashinfer.append_paged_mla_kv_cache(k[:, 0], v[:, 0], *table[:2], *caches, *table[2:])
    return kv


REGISTERED = [
    *("reshape_and_cache_flash", "concat_and_cache_mla", "gather_cached_kv", "copy_blocks"),
    *("swap_blocks", "rope_and_cache"),
]
OTHERS = [
    *("reshape_and_cache", "rope_and_cache with a norm"),
    *("append_paged_kv_cache", "append_paged_mla_kv_cache"),
]


def check(op, call, device):
    x = random(3, 3, 2, 8, dtype=torch.float32, device=device)
    weight = torch.full((8,), 2.0, device=device, requires_grad=True)
    got, expected = (torch.zeros(2, 2, 4, 2, 8, device=device) for _ in range(2))
    with torch.no_grad():
        expected = run(op, x, weight, expected)
    got = call(op, x, weight, got)
    assert expected.any()
    assert torch.equal(got, expected)
    with pytest.raises(NotImplementedError, match=f"{op.split()[0]} has no gradient"):
        (got.sum() + weight.sum()).backward()


@pytest.mark.parametrize("op", REGISTERED + OTHERS)
def test_the_forward_runs_and_the_backward_raises(device, op):
    check(op, run, device)


@pytest.mark.parametrize(
    ("backend", "place"),
    [("aot_eager", "cpu"), pytest.param("inductor", "cuda", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("op", REGISTERED)
def test_so_it_is_when_compiled(op, backend, place):
    torch.compiler.reset()
    check(op, torch.compile(run, fullgraph=True, backend=backend), place)


def test_an_fp8_cache_passes_the_refusal_on_to_what_is_gathered(device):
    key = torch.ones(1, 2, 8, device=device, requires_grad=True)
    kv = torch.zeros(2, 1, 4, 2, 8, dtype=torch.float8_e4m3fn, device=device)
    found = torch.zeros(2, 1, 2, 8, device=device)
    for _ in range(2):
        kg.cache_ops.reshape_and_cache_flash(key, key, *kv, [0], "fp8")
    kg.cache_ops.gather_cached_kv(*found, *kv, [0], "fp8")
    assert (found == 1).all()
    with pytest.raises(NotImplementedError, match="gather_cached_kv has no gradient"):
        found.sum().backward()
