"""Random batches against float64, under every schedule that the cost model might choose."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attn.scenes import decode_scene
from tests.attn.strategies import any_candidate, batches, forests

pytestmark = pytest.mark.usefixtures("small_gpu")

SHAPES = {
    "llama": {"heads": (8, 2), "dim": 128, "block_size": 16},
    "bf16": {"heads": (8, 1), "dim": 64, "block_size": 64, "dtype": torch.bfloat16},
    "fp32": {"heads": (6, 2), "dim": 48, "block_size": 8, "dtype": torch.float32},
    "one-head-tiny-blocks": {"heads": (2, 2), "dim": 32, "block_size": 1},
    "odd-everything": {"heads": (7, 1), "dim": 72, "block_size": 3, "dtype": torch.bfloat16},
    "largest": {"heads": (4, 1), "dim": 256, "block_size": 256},
    "blocks-across-kv-tiles": {"heads": (5, 1), "dim": 96, "block_size": 48},
    "group-over-two-ctas": {"heads": (71, 1), "dim": 64, "block_size": 128},
}


def any_plan(scene, seed):
    with any_candidate(seed):
        return scene.plan()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@settings(max_examples=12)
@given(data=st.data(), seed=st.integers(0, 99))
def test_any_batch_matches_float64(device, shape, data, seed):
    scene = decode_scene(*data.draw(batches(shape["block_size"])), device, **shape)
    scene.check(any_plan(scene, seed))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@settings(max_examples=8)
@given(batch=forests(16, max_rows=6), seed=st.integers(0, 99), data=st.data())
def test_a_bad_token_changes_no_bit_of_rows_that_lack_it(device, poison, batch, seed, data):
    scene = decode_scene(*batch, device)
    plan = any_plan(scene, seed)
    before = scene.run(plan)
    slots = [
        {(row[token // 16], token % 16) for token in range(length)}
        for row, length in zip(*batch, strict=True)
    ]
    slot = data.draw(st.sampled_from(sorted(set().union({(0, 0)}, *slots), reverse=True)))
    data.draw(st.sampled_from([scene.v, scene.k]))[slot] = poison

    healthy = torch.tensor([slot not in own for own in slots])
    after = scene.run(plan)
    for was, now in zip(before, after, strict=True):
        assert torch.equal(was[healthy], now[healthy])
