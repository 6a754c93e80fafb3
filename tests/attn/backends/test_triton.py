"""The kernels compile for real GPUs, fit them, and keep what makes them fast."""

import pytest
import torch

import kvgrove as kg
from kvgrove.attn.planning import inputs
from kvgrove.runtime import gpu as gpus
from tests.attn.problems import tree_problem
from tests.attn.scenes import Model, make_scene, samples
from tests.offline import compile_launches

GPUS = {
    80: gpus.Gpu(108, 164 * 1024, 80),
    86: gpus.Gpu(84, 100 * 1024, 86),
    90: gpus.H100,
}


def attend_as(capability, tree, **options):
    gpus.H100 = GPUS[capability]  # what a CPU tensor's device is taken to be
    return tree_problem(tree, "cpu", **options).run()


def launch_usual_shapes(capability):
    for block_size in (16, 48, 128):
        attend_as(capability, "1,64_2048,32", heads=(32, 8), dim=128, block_size=block_size)
    attend_as(capability, "1_20000", heads=(7, 1), dim=128, dtype=torch.bfloat16)


def launch_largest_shapes(capability):
    for dtype in (torch.float16, torch.float32):
        state = attend_as(capability, "1,64_2048,32", heads=(8, 1), dim=256, dtype=dtype)
    kg.merge_states(*state, *state)


def launch_many_batches(capability):
    for tree in ("1,64_2048,32", "1,17_4000,1", "1,33_1024,160", "2,48_1600,16"):
        attend_as(capability, tree, heads=(32, 8), dim=128)


def launch_features(capability):
    gpus.H100 = GPUS[capability]
    inputs._is_on = lambda values, _: torch.is_tensor(values)
    everything = {"fp8": torch.float8_e4m3fn, "softcap": 9.0, "sinks": True, "window": 99}
    for model in (
        Model(dim=192, v_dim=128, dtype=torch.bfloat16, deterministic=True, **everything),
        Model(dim=64, v_dim=256),
        Model((16, 1), 576, rope=64),
    ):
        scene = make_scene(*samples(64, [3]), 1, "cpu", model)
        scene.run(scene.plan(on_device=model.deterministic))


def launch_slices(capability):
    gpus.H100 = GPUS[capability]._replace(hopper=True)
    for model in (Model(dim=256), Model((16, 1), 576, rope=64)):
        make_scene(*samples(64, [3]), 1, "cpu", model, dtype=torch.float32).run()


@pytest.mark.parametrize("capability", GPUS)
def test_planning_and_every_feature_compile_and_fit(capability):
    binaries = compile_launches(launch_features, capability)
    assert {"clamp_lengths", "publish", "attend_items"} <= {binary.name for binary in binaries}
    assert max(binary.shared for binary in binaries) + 1024 <= GPUS[capability].shared_bytes


def test_plans_for_hoppers_kernel_fit_this_one_in_float32():
    binaries = compile_launches(launch_slices, 90)
    assert [binary.name for binary in binaries[::2]] == ["attend_items"] * 2
    assert max(binary.shared for binary in binaries) + 1024 <= GPUS[90].shared_bytes


@pytest.mark.parametrize("capability", [80, 90])
def test_loads_are_wide_and_pipelined_and_products_use_tensor_cores(capability):
    binaries = compile_launches(launch_usual_shapes, capability)
    assert [binary.name for binary in binaries] == ["attend_items", "merge_partials"] * 4
    for binary in binaries[::2]:
        assert "cp.async.cg.shared.global" in binary.ptx
        assert "cp.async.ca.shared.global" not in binary.ptx, "an index load joined the pipeline"
        assert ("griddepcontrol.wait" in binary.ptx) == (capability == 90)
        assert "mma" in binary.ptx
    wide = binaries[0]
    assert ("wgmma" in wide.ptx) == (capability == 90)
    assert 2 * (wide.shared + 1024) <= GPUS[capability].shared_bytes


@pytest.mark.parametrize("capability", GPUS)
def test_the_largest_heads_fit_in_shared_memory(capability):
    binaries = compile_launches(launch_largest_shapes, capability)
    assert binaries[-1].name == "merge_pairs"
    assert max(binary.shared for binary in binaries) + 1024 <= GPUS[capability].shared_bytes


def test_batch_sizes_and_lengths_cause_no_recompile():
    assert len({binary.ptx for binary in compile_launches(launch_many_batches, 90)[::2]}) == 1
