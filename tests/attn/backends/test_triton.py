"""The kernels compile for real GPUs, fit them, and keep what makes them fast."""

from functools import partial
from unittest import mock

import pytest
import torch

import kvgrove as kg
from kvgrove.attn.planning import inputs
from kvgrove.runtime import gpu as gpus
from tests.attn.scenes import Model, make_scene, samples, tree_scene
from tests.offline import compile_launches

GPUS = {
    80: gpus.Gpu(108, 164 * 1024, 80),
    86: gpus.Gpu(84, 100 * 1024, 86),
    90: gpus.H100,
}


def attend_to(tree, **model):
    return tree_scene(tree, "cpu", **model).run()


def usual_shapes():
    for block_size in (16, 48, 128):
        attend_to("1,64_2048,32", heads=(32, 8), dim=128, block_size=block_size)
    attend_to("1_20000", heads=(7, 1), dim=128, dtype=torch.bfloat16)


def largest_shapes():
    for dtype in (torch.float16, torch.float32):
        state = attend_to("1,64_2048,32", heads=(8, 1), dim=256, dtype=dtype)
    kg.merge_states(*state, *state)


def heads_of_512():
    """A Planner takes the wide tile config. With one KV head, its plan is one for MLA."""
    for model in (
        Model((16, 2), 512),
        Model((16, 2), 512, dtype=torch.float32),
        Model((16, 2), 512, dtype=torch.float32, deterministic=True),
        Model((8, 1), 512),
    ):
        scene = make_scene(*samples(64, [3]), 1, "cpu", model)
        scene.run(scene.planner().plan(*scene.indices()))


def many_batches():
    for tree in ("1,64_2048,32", "1,17_4000,1", "1,33_1024,160", "2,48_1600,16"):
        attend_to(tree, heads=(32, 8), dim=128)


def features():
    everything = {"fp8": torch.float8_e4m3fn, "softcap": 9.0, "sinks": True, "window": 99}
    for model in (
        Model(dim=192, v_dim=128, dtype=torch.bfloat16, deterministic=True, **everything),
        Model(dim=64, v_dim=256),
        Model((16, 1), 576, rope=64),
    ):
        scene = make_scene(*samples(64, [3]), 1, "cpu", model)
        with mock.patch.object(inputs, "_is_on", lambda values, _: torch.is_tensor(values)):
            scene.run(scene.plan(on_device=model.deterministic))


def float32_layers():
    for model in (Model(dim=32), Model(dim=256), Model((16, 1), 576, rope=64)):
        make_scene(*samples(64, [3]), 1, "cpu", model, dtype=torch.float32).run()


def run_on(gpu, calls, _):
    gpus.describe_gpu.cache_clear()
    with mock.patch.object(gpus, "H100", gpu):  # what a CPU tensor's device is taken to be
        calls()
    gpus.describe_gpu.cache_clear()


def launches_of(calls, gpu):
    return compile_launches(partial(run_on, gpu, calls), gpu.capability)


def fit(launches, gpu):
    return max(launch.shared for launch in launches) + 1024 <= gpu.shared_bytes


@pytest.mark.parametrize("capability", GPUS)
def test_planning_and_every_feature_compile_and_fit(capability):
    launches = launches_of(features, GPUS[capability])
    assert {"clamp_lengths", "publish", "attend_items"} <= {launch.name for launch in launches}
    if capability == 86:  # which runs 8.0's binaries, and has only its tile configs to itself
        same = zip(launches, launches_of(features, GPUS[80]), strict=True)
        launches = [own if own.name == "attend_items" else older for own, older in same]
    for launch in launches:
        launch.compile()
    assert fit(launches, GPUS[capability])


def test_plans_for_hoppers_kernel_fit_this_one_in_float32():
    launches = launches_of(float32_layers, GPUS[90]._replace(hopper=True))
    assert [launch.name for launch in launches[::2]] == ["attend_items"] * 3
    launches[0].compile()  # the wide heads take ten seconds each, and are only measured
    assert fit(launches, GPUS[90])


@pytest.mark.parametrize("capability", [80, 90])
def test_loads_are_wide_and_pipelined_and_products_use_tensor_cores(capability):
    launches = launches_of(usual_shapes, GPUS[capability])
    assert [launch.name for launch in launches] == ["attend_items", "merge_partials"] * 4
    for ptx in (launch.ptx for launch in launches[::2]):
        assert "cp.async.cg.shared.global" in ptx
        assert "cp.async.ca.shared.global" not in ptx, "an index load joined the pipeline"
        assert ("griddepcontrol.wait" in ptx) == (capability == 90)
        assert "mma" in ptx
    wide = launches[0]
    assert ("wgmma" in wide.ptx) == (capability == 90)
    assert 2 * (wide.shared + 1024) <= GPUS[capability].shared_bytes


def test_batch_sizes_and_lengths_cause_no_recompile():
    assert len({launch.ptx for launch in launches_of(many_batches, GPUS[90])[::2]}) == 1


@pytest.mark.parametrize("capability", GPUS)
def test_the_largest_heads_fit_in_shared_memory(capability):
    launches = launches_of(largest_shapes, GPUS[capability])
    assert launches[-1].name == "merge_pairs"
    for launch in (launches[0], launches[-1]):  # float32 takes ten seconds, and is only measured
        launch.compile()
    assert fit(launches, GPUS[capability])


@pytest.mark.parametrize("gpu", [*GPUS.values(), GPUS[90]._replace(hopper=True)], ids=str)
def test_heads_of_512_fit_in_shared_memory(gpu):
    launches = launches_of(heads_of_512, gpu)[::2]
    assert [launch.name for launch in launches] == ["attend_items"] * 4
    if gpu == GPUS[80]:
        launches[0].compile()
    assert fit(launches, gpu)
