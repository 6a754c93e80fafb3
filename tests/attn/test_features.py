"""Features in combination, on random batches, against float64, however the plan is made."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attn.scenes import Model, make_scene
from tests.attn.strategies import any_candidate, ragged_batches

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MODELS = {
    "ragged": Model(dim=128),
    "window-fp8": Model(window=150, fp8=E4M3),
    "gemma": Model(heads=(4, 2), dim=256, dtype=torch.bfloat16, window=70, softcap=2.0),
    "gemma-4": Model(heads=(16, 2), dim=512, dtype=torch.bfloat16),
    "one-wide-head": Model(heads=(8, 1), dim=320, v_dim=512, fp8=E4M3),
    "sinks-window": Model(
        heads=(8, 1), dtype=torch.bfloat16, block_size=64, window=128, sinks=True
    ),
    "encoder": Model(heads=(2, 2), dim=48, block_size=3, dtype=torch.float32, causal=False),
    "encoder-window": Model(block_size=48, causal=False, window=5, fp8=E5M2),
    "narrow-values": Model(heads=(3, 1), dim=192, v_dim=128, fp8=E4M3, dtype=torch.bfloat16),
    "wide-values": Model(dim=32, v_dim=200, block_size=1, sinks=True),
    "mla": Model(heads=(16, 1), dim=576, rope=64, block_size=64),
    "mla-fp8-many-heads": Model(heads=(80, 1), dim=320, rope=64, fp8=E4M3, window=200),
    "mla-many-heads": Model(
        (100, 1), 576, 3, torch.bfloat16, rope=64, window=90, softcap=4.0, sinks=True
    ),
    "mla-float32": Model(heads=(4, 1), dim=512, rope=0, dtype=torch.float32),
    "everything": Model(fp8=E4M3, softcap=30.0, sinks=True, window=300, deterministic=True),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def draw_scene(data, model, device):
    most_queries = 400 // model.heads[0]
    return make_scene(*data.draw(ragged_batches(model, most_queries, max_rows=7)), device, model)


@every_model
@settings(max_examples=6)
@given(data=st.data(), seed=st.integers(0, 99), fixed=st.booleans())
def test_planned_on_the_host(device, small_gpu, model, data, seed, fixed):
    scene = draw_scene(data, model, device)
    with any_candidate(seed):
        plan = scene.planner().plan(*scene.indices()) if fixed else scene.plan()
    scene.check(plan)


@every_model
@settings(max_examples=4)
@given(data=st.data())
def test_planned_on_the_device(kernels, model, data):
    scene = draw_scene(data, model, kernels)
    scene.check(scene.plan(on_device=True))
