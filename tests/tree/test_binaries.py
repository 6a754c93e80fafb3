"""The kernels compile for real GPUs, fit them, and keep what makes them fast."""

import re
from functools import partial
from unittest import mock

import pytest
import torch

import kvgrove as kg
from kvgrove.tree.hopper import launch as hopper
from tests.attn.backends.test_triton import GPUS, fit
from tests.offline import compile_launches


def attend(gpu, calls, _):
    with mock.patch("kvgrove.tree.launch.describe_gpu", return_value=gpu):
        for tokens, dim, dtype, options in calls:
            q, k, v = (torch.zeros(tokens, h, dim, dtype=dtype).requires_grad_() for h in (4, 2, 2))
            kg.tree_attention(q, k, v, kg.pack_tree([range(tokens)]), **options).sum().backward()


def launches_of(gpu, *calls):
    return compile_launches(partial(attend, gpu, calls), gpu.capability)


@pytest.mark.parametrize("capability", [80, 90])
def test_three_binaries_with_wide_loads_and_tensor_cores_serve_every_tree(capability):
    calls = [(tokens, 128, torch.bfloat16, {}) for tokens in (1, 48, 301, 5000)]
    binaries = {launch.ptx for launch in launches_of(GPUS[capability], *calls)}
    assert len(binaries) == 3
    wanted = ("cp.async.bulk.tensor", "wgmma") if capability == 90 else ("cp.async.cg", "mma.sync")
    for ptx in binaries:
        assert all(instruction in ptx for instruction in wanted)
        assert "ld.global.b16" not in ptx


@pytest.mark.parametrize("capability", [86, 90])
def test_the_widest_heads_with_every_option_fit_in_shared_memory(capability):
    options = {"window": 9, "softcap": 5.0, "sinks": torch.zeros(4)}
    shapes = [(256, torch.bfloat16), (512, torch.float16), (256, torch.float32)]
    launches = launches_of(GPUS[capability], *[(20, *shape, options) for shape in shapes])
    assert len(launches) == 9
    assert fit(launches, GPUS[capability])


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 128), (torch.float16, 64)])
def test_hoppers_kernels_fit_their_registers_with_their_products_asynchronous(dtype, dim):
    report = hopper.build(dtype, dim).report
    assert report.count("Used 168 registers") == 3  # which the warpgroups then trade
    assert not re.search("warning|Performance Loss", report), report
    assert max(map(int, re.findall(r"(\d+) bytes stack frame", report))) <= 8  # a producer's
