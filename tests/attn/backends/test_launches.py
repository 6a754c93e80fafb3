"""What the GPU backends hand to the driver and to Triton's binaries, with both of those faked."""

import ctypes
import struct
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kvgrove.attn import planner
from kvgrove.attn.plan.plan import unwrap
from kvgrove.attn.plan.tables import partial_width
from kvgrove.runtime import driver, gpu, internals
from tests.attn.scenes import Model, make_scene, samples

if sys.platform != "linux":
    pytest.skip("needs Triton and NVRTC", allow_module_level=True)

from kvgrove.attn.backends.hopper import backend as hopper
from kvgrove.attn.backends.hopper import compile, launch, tensor_maps
from kvgrove.attn.backends.triton import backend as triton
from kvgrove.runtime.launch import Launcher

STREAM, PARTIALS = 7, 2**40
MODELS = {
    "plain": Model(),
    "everything": Model(v_dim=32, fp8=torch.float8_e4m3fn, softcap=5.0, sinks=True),
    "mla": Model((4, 1), 576, rope=64),
}
every_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture
def fake(monkeypatch):
    """Host tensors pass for a GPU's. Lists the launches, and the sizes of the partials."""
    fake = SimpleNamespace(launches=[], sizes=[], freed=[], capturing=False)

    def launch_kernel(config, function, pointer, extra):
        arguments = compile.Arguments.from_address(*struct.unpack("P", pointer))
        ctas, *_, stream, _, _ = driver._LAUNCH.unpack(config)
        fake.launches.append((ctas, stream, type(arguments).from_buffer_copy(arguments)))

    def call(name, *arguments):
        if name == "cuTensorMapEncodeTiled":  # here a map is just its address
            ctypes.memmove(arguments[0], ctypes.byref(arguments[3]), 8)

    def start(grid, stream, arguments):
        fake.launches.append((grid, stream, arguments))

    def through_triton(self, device, grid, tensors, scalars, layout, **options):
        partials = next(each for each in tensors if each is not None and each.ndim == 1)
        addresses = [None if each is None else each.data_ptr() for each in tensors]
        pointers = [PARTIALS if each == partials.data_ptr() else each for each in addresses]
        start(grid, STREAM, (*pointers, *scalars, *layout))
        return start

    monkeypatch.setattr(driver, "_library", lambda: SimpleNamespace(cuLaunchKernelEx=launch_kernel))
    monkeypatch.setattr(driver, "_call", call)
    monkeypatch.setattr(driver, "_enter_context", lambda: None)
    monkeypatch.setattr(launch, "load", lambda *_: [driver.Kernel(None, "", 128)] * 3)
    monkeypatch.setattr(launch, "mapper", tensor_maps.mapper.__wrapped__)
    monkeypatch.setattr(Launcher, "__call__", through_triton)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: fake.capturing)
    monkeypatch.setattr(internals, "current_device", lambda: None)
    monkeypatch.setattr(internals, "current_stream", lambda index: STREAM)
    monkeypatch.setattr(internals, "allocate", lambda size, _: fake.sizes.append(size) or PARTIALS)
    monkeypatch.setattr(internals, "free", fake.freed.append)
    for backend in (hopper, triton):
        monkeypatch.setattr(backend, "uses_triton", lambda device: True)

    def two_layers(model, on_hopper):
        monkeypatch.setattr(planner, "gpu_for", lambda _: gpu.H100._replace(hopper=on_hopper))
        first = make_scene(*samples(2048, [40, 7]), 1, "cpu", model)
        second = replace(first, q=first.q.clone(), k=first.k.clone(), v=first.v.clone())
        second.options = {
            k: v.clone() if torch.is_tensor(v) else v for k, v in first.options.items()
        }
        return first, second, first.plan()

    fake.two_layers = two_layers
    return fake


@every_model
def test_hoppers_kernels_get_a_later_layers_own_addresses(fake, model):
    first, scene, plan = fake.two_layers(model, on_hopper=True)
    first.run(plan)
    out, lse = scene.run(plan)
    data, mla = unwrap(plan), model.rope is not None
    (ctas, stream, a), (merge_ctas, _, merging) = fake.launches[2:]
    assert (ctas, stream) == (data.layout.workers * model.heads[1], STREAM)
    assert merge_ctas
    assert bytes(merging) == bytes(a)

    second = scene.k[..., 512:] if mla else scene.v
    assert a.maps.first.opaque[0] == scene.k.data_ptr()
    assert a.maps.second.opaque[0] == second.data_ptr()
    tensors = {"q_at": scene.q, "out_at": out, "lse": lse, "plan": data.buffer, "v_scales": None}
    tensors |= {"q_pe_at": scene.q[..., 512:] if mla else None, "sinks": scene.options.get("sinks")}
    tensors |= {"k_scales": scene.options.get("k_scale")}
    for name, tensor in tensors.items():
        assert getattr(a, name) == (None if tensor is None else tensor.data_ptr()), name
    assert (a.q_token_stride, a.q_head_stride) == scene.q.stride()[:2]
    assert (a.out_token_stride, a.out_head_stride) == out.stride()[:2]
    assert (a.k_scale_stride, a.v_scale) == ((1, 0.375) if model.fp8 else (-1, 1))
    assert (a.queries_at, a.merges_at, a.sources_at, a.kv_tiles_at) == data.layout[:4]
    assert (a.tokens, a.softcap) == (2, model.softcap or 0)
    assert a.scale == pytest.approx(model.dim**-0.5)
    assert fake.freed == [a.partials] * 2
    assert fake.sizes == [4 * data.layout.partials * partial_width(*out.shape[1:])] * 2


@every_model
@pytest.mark.parametrize("return_lse", [False, True])
def test_tritons_binaries_get_what_triton_itself_would(fake, model, return_lse):
    first, scene, plan = fake.two_layers(model, on_hopper=False)
    out = first.q.new_empty(2, model.heads[0], first.v.shape[-1])
    first.run(plan, out=out.clone(), return_lse=return_lse)
    replayed = scene.run(plan, out=out, return_lse=return_lse)
    unwrap(plan).launches.clear()
    checked = scene.run(plan, out=out, return_lse=return_lse)
    same = {checked[1].data_ptr(): replayed[1].data_ptr()} if return_lse else {}
    assert len(fake.sizes) == 1
    assert fake.launches[2:4] == [
        (grid, stream, tuple(same.get(each, each) for each in arguments))
        for grid, stream, arguments in fake.launches[4:]
    ]


def test_hoppers_kernel_gets_aligned_copies_of_odd_queries(fake):
    _, scene, plan = fake.two_layers(Model(), on_hopper=True)
    scene.q, out = scene.q.new_zeros(2, 2, 8, 65)[..., 1:]
    for _ in range(2):
        assert scene.run(plan, out=out)[0] is out
        *_, a = fake.launches[-1]
        assert a.q_at % 16 == a.out_at % 16 == 0
        assert (a.q_token_stride, a.q_head_stride, a.out_head_stride) == (8 * 64, 64, 64)


@pytest.mark.parametrize("on_hopper", [True, False])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_captured_plan_lives_as_long_as_the_cache(fake, on_hopper, calls_before):
    first, scene, plan = fake.two_layers(Model(), on_hopper)
    for _ in range(calls_before):
        first.run(plan)
    fake.capturing = True
    scene.run(plan)
    buffer = weakref.ref(unwrap(plan).buffer)
    del plan
    assert buffer() is not None
    del scene
    assert buffer() is None


def test_a_field_that_the_kernel_lacks_cannot_be_set():
    with pytest.raises(AttributeError):
        compile.Arguments().no_such_field = 1
