"""A call that skips its checks must make exactly the launch that the checks would have led to."""

import gc

import pytest
import torch

import kvgrove as kg
from kvgrove import cache_ops
from kvgrove.cache import blocks, transfer
from kvgrove.rope import fused, module
from kvgrove.runtime import internals
from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.replay import LaunchCache, Replayable
from tests.cache.calls import OPS, typical_call


@pytest.fixture(scope="module")
def replayables():
    return [each for each in gc.get_objects() if type(each) is Replayable]


@pytest.fixture
def launches(monkeypatch, replayables):
    """Has host tensors pass for a GPU's, and lists each launch as (its route, its arguments)."""
    seen = []

    def start(grid, stream, arguments):
        seen.append(("replayed", (grid, *arguments)))

    def launch(self, device, grid, tensors, scalars, layout, **options):
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        seen.append(("checked", (grid, *pointers, *scalars, *layout)))
        return start

    monkeypatch.setattr(Launcher, "__call__", launch)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(internals, "current_device", lambda: None)
    monkeypatch.setattr(internals, "current_stream", lambda index: 0)
    for each in (blocks, transfer, fused, module):
        monkeypatch.setattr(each, "uses_triton", lambda device: True)
    for each in replayables:
        monkeypatch.setattr(each, "_launches", LaunchCache())
    return seen


@pytest.mark.parametrize("op", OPS)
def test_a_replay_on_other_tensors_launches_as_a_checked_call_does(launches, monkeypatch, op):
    first, second = typical_call(op, "cpu")[0], typical_call(op, "cpu", seed=1)[0]
    first()
    second()
    second()
    monkeypatch.setenv("KVGROVE_CHECK_INDICES", "1")
    second()
    routes, arguments = zip(*launches, strict=True)
    by_address = op in ("copy", "swap")
    assert routes == ("checked", "checked" if by_address else "replayed", "replayed", "checked")
    assert arguments[0] != arguments[1] == arguments[2] == arguments[3]


def test_whatever_the_checks_look_at_makes_a_new_call(launches):
    caches, rows = torch.zeros(2, 2, 4, 1, 8, dtype=torch.uint8), torch.ones(4, 1, 8)
    slots = torch.arange(4)
    usual = {"key": rows[:2], "value": rows[:2], "slot_mapping": slots[:2], "k_scale": 1.0}
    changes = [
        {},
        {"key": rows[::2]},
        {"key": rows.view(-1)[1:17].view(2, 1, 8)},
        {"slot_mapping": slots[:1]},
        {"slot_mapping": slots[:2].int()},
        {"k_scale": 2.0},
        *[{"slot_mapping": slots[::2]}] * 2,  # copied to be dense, so never replayed
    ]
    for change in changes:
        fixed = {"key_cache": caches[0], "value_cache": caches[1], "kv_cache_dtype": "fp8"}
        cache_ops.reshape_and_cache_flash(**fixed | usual | change)
    assert [route for route, _ in launches] == ["checked"] * len(changes)


def test_the_debug_switch_checks_indices_on_the_device(launches, monkeypatch):
    arguments = (*torch.ones(2, 1, 1, 8), *torch.zeros(2, 2, 4, 1, 8), torch.tensor([8]))
    cache_ops.reshape_and_cache_flash(*arguments)
    monkeypatch.setenv("KVGROVE_CHECK_INDICES", "1")
    with pytest.raises(ValueError, match="below the cache's 8 slots"):
        cache_ops.reshape_and_cache_flash(*arguments)
    assert len(launches) == 1


def test_which_arguments_alias_makes_a_new_call(launches):
    rope, indices = kg.get_rope(8, max_position=9), torch.arange(2)
    (q, k, v), caches, weights = torch.ones(3, 2, 8), torch.zeros(2, 1, 4, 1, 8), torch.ones(2, 8)

    def call(key, k_weight):
        tensors = (indices, q, key, v, *caches, indices)
        kg.rope_and_cache(rope, *tensors, q_norm_weight=weights[0], k_norm_weight=k_weight)

    call(k, weights[0])
    with pytest.raises(ValueError, match="key"):
        call(q, weights[1])
