"""The cache ops and rotary embeddings under `torch.compile`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import fresh_cache
from torch.utils._python_dispatch import TorchDispatchMode

import kvgrove as kg
from kvgrove.cache import tokens
from tests.cache.calls import OPS, typical_call
from tests.cache.layouts import assert_same_bits, random

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REGISTERED = [op for op in OPS if "append" not in op]

pytestmark = pytest.mark.filterwarnings("ignore:dynamo_pgo", "ignore:`torch.jit")


@pytest.fixture(autouse=True, scope="module")
def _an_empty_cache_on_disk():
    with fresh_cache():
        yield


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize("op", REGISTERED)
def test_an_op_compiles_whole_and_gives_the_same_bits(op):
    plain, expected = typical_call(op, DEVICE)
    plain()
    call, got = typical_call(op, DEVICE)
    torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")()
    assert_same_bits(got, expected)


class Recorder(TorchDispatchMode):
    """Notes the calls of kvgrove's registered ops, and makes none of them."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "kvgrove":
            return op(*args, **kwargs or {})
        self.calls[op] = args
        return None


@pytest.mark.parametrize("op", ["write", "gather", "mla write", "copy", "swap", "mrope", "fused"])
def test_only_compiled_code_uses_the_registered_ops_and_they_pass_opcheck(op):
    call, _ = typical_call(op, DEVICE)
    with Recorder() as recorder:
        call()
    assert not recorder.calls

    def record(graph, inputs):
        def run(*tensors):
            with recorder:
                return graph(*tensors)

        return run

    torch.compile(lambda: call(), fullgraph=True, backend=record)()
    assert len(recorder.calls) == 2
    for registered, arguments in recorder.calls.items():
        torch.library.opcheck(registered, arguments)


VIEWS = {
    "halves": ((2, 6, 4, 2, 8), lambda kv: kv.unbind(0)),
    "stacked": ((6, 2, 4, 2, 8), lambda kv: kv.unbind(1)),
    "fused": ((6, 2, 4, 16), lambda kv: kv.transpose(1, 2).chunk(2, -1)),
}


@pytest.mark.parametrize(
    ("layout", "split_inside", "dynamic"),
    [
        ("halves", False, None),
        ("stacked", False, None),
        ("halves", True, True),
        ("fused", True, None),
    ],
)
def test_inductor_writes_to_views_of_one_tensor_in_place(
    monkeypatch, layout, split_inside, dynamic
):
    shape, split = VIEWS[layout]
    storages, write = set(), tokens.write

    def spy(key, value, cache, *rest):
        storages.update(side.untyped_storage().data_ptr() for side in (cache.k, cache.v))
        return write(key, value, cache, *rest)

    def step(key, value, slots, *caches):
        k, v = split(*caches) if split_inside else caches
        kg.cache_ops.reshape_and_cache_flash(key, value, k, v, slots)

    monkeypatch.setattr(tokens, "write", spy)
    monkeypatch.setenv("KVGROVE_CHECK_INDICES", "1")  # or a GPU replays its launch past the spy
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic)
    got, expected = (torch.zeros(shape, dtype=torch.float16, device=DEVICE) for _ in range(2))
    for count in (3, 5):
        rows = (*random(2, count, 2, 8, device=DEVICE), 3 * torch.arange(count, device=DEVICE))
        compiled(*rows, *([got] if split_inside else split(got)))
        assert storages == {got.untyped_storage().data_ptr()}
        step(*rows, *([expected] if split_inside else split(expected)))
        storages.clear()
        assert_same_bits([got], [expected])


ROPE = kg.get_rope(8, max_position=64)
IN_PLACE = {
    "write": lambda k, v, x, at: kg.cache_ops.reshape_and_cache_flash(*x, k, v, at),
    "mla write": lambda k, v, x, at: kg.cache_ops.concat_and_cache_mla(
        *x[:, :, 0], v.flatten(2), at
    ),
    "gather": lambda k, v, x, at: kg.cache_ops.gather_cached_kv(
        k[:, 0], v[:, 0], *x[:, :, None], at
    ),
    "copy": lambda k, v, x, at: kg.cache_ops.copy_blocks([k], [v], at[None, :2]),
    "swap": lambda k, v, x, at: kg.cache_ops.swap_blocks(k, v, at[None, :2]),
    "rope": lambda k, v, x, at: ROPE(at, k[:, 0], v[:, 0])[0] + 1,
    "fused": lambda k, v, x, at: kg.rope_and_cache(ROPE, at, x[0] + 1, x[1] + 1, x[0], k, v, at),
}


def assert_each_layer_is_written(step, compiled, split):
    got = random(3, 3, 2, 4, 2, 8, device=DEVICE)
    expected, at = got.clone(), torch.tensor([1, 2, 0], device=DEVICE)
    for layer in (0, 1, 0):
        x = random(2, 3, 2, 8, device=DEVICE, seed=1 + layer)
        step(*split(expected[layer]), x, at)
        compiled(*split(got[layer]), x, at)
        assert_same_bits([got], [expected])


@pytest.mark.parametrize(
    ("op", "backend", "dynamic"),
    [
        *((op, "aot_eager", None) for op in IN_PLACE),
        ("write", "inductor", None),
        ("write", "aot_eager", True),
    ],
)
def test_interleaved_views_of_another_layer_are_written_there(op, backend, dynamic):
    compiled = torch.compile(IN_PLACE[op], fullgraph=True, backend=backend, dynamic=dynamic)
    assert_each_layer_is_written(IN_PLACE[op], compiled, lambda kv: kv.unbind(1))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_another_layer_that_is_split_inside_is_written_there(backend):
    def step(kv, x, at):
        IN_PLACE["write"](*kv.unbind(1), x, at)

    compiled = torch.compile(step, fullgraph=True, backend=backend)
    try:
        assert_each_layer_is_written(step, compiled, lambda kv: [kv])
    except ValueError as error:
        if torch.__version__ >= "2.13" or "slice it there" not in str(error):
            raise


def test_layers_that_do_not_interleave_share_one_graph():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(IN_PLACE["write"], fullgraph=True, backend=counter)
    assert_each_layer_is_written(IN_PLACE["write"], compiled, lambda kv: kv.view(2, 3, 4, 2, 8))
    assert counter.frame_count == 1


def test_a_view_that_the_compiler_misplaced_is_refused():
    first, second = torch.zeros(2, 3)
    assert kg.cache_ops  # which registers the op
    with pytest.raises(ValueError, match="slice it there"):
        torch.ops.kvgrove.touch(first, second)


def test_inductor_compiles_layers_that_project_rotate_and_write():
    rope = kg.get_rope(8, max_position=64)
    weight = random(48, 48, dtype=torch.float32, device=DEVICE) / 8

    def layers(x, positions, kv):
        for cache in kv:
            x = x @ weight
            kg.rope_and_cache(rope, positions, *x.split(16, 1), *cache, positions)
        return x

    compiled = torch.compile(layers, fullgraph=True)
    got, expected = (torch.zeros(2, 2, 4, 4, 2, 8, device=DEVICE) for _ in range(2))
    for count in (3, 5, 7):
        x = random(count, 48, dtype=torch.float32, device=DEVICE)
        positions = torch.arange(count, device=DEVICE) + count
        torch.testing.assert_close(compiled(x, positions, got), layers(x, positions, expected))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("method", "backend"), [("forward_cuda", "aot_eager"), ("forward_native", "eager")]
)
def test_a_batch_with_offsets_is_rotated_at_any_size(method, backend):
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    rotate = getattr(kg.get_rope(8, max_position=11, rope_parameters=scaling), method)
    compiled = torch.compile(rotate, fullgraph=True, dynamic=True, backend=backend)
    for length in (3, 5):
        positions = torch.arange(2 * length, device=DEVICE).view(2, length)
        inputs = random(2, 2, length, 16, dtype=torch.float32, device=DEVICE)
        offsets = torch.ones_like(positions)
        got = compiled(positions, *map(torch.clone, inputs), offsets)
        torch.testing.assert_close(got, rotate(positions, *inputs, offsets))
    with pytest.raises(ValueError, match="max_model_len; got 11"):
        compiled(positions, *inputs, offsets + 1)


def test_a_name_can_be_first_used_inside_a_compiled_function(pytestconfig):
    program = """
import sys, torch, kvgrove as kg
rope = kg.get_rope(2, max_position=4)
assert "torch._dynamo" not in sys.modules
@torch.compile(fullgraph=True, backend="eager")
def step(rows, kv, slots):
    kg.rope_and_cache(rope, slots, *rows, *kv, slots)
    kg.cache_ops.copy_blocks([kv[0]], [kv[1]], torch.tensor([[0, 1]]))
step(torch.ones(3, 1, 1, 2), kv := torch.zeros(2, 2, 1, 1, 2), torch.tensor([0]))
print(kv.sum().item())
"""
    source = pytestconfig.rootpath / "src"
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=source, text=True)
    assert printed == "8.0\n"


def test_a_numpy_scale_works_as_it_does_eagerly():
    def write(key, cache, slots, scale):
        kg.cache_ops.reshape_and_cache_flash(key, key, *cache.unbind(0), slots, "fp8", scale, scale)

    key, slots = random(3, 2, 8), torch.arange(3)
    got, expected = (torch.zeros(2, 1, 4, 2, 8, dtype=torch.uint8) for _ in range(2))
    torch.compile(write, fullgraph=True, backend="aot_eager")(key, got, slots, np.float64(0.5))
    write(key, expected, slots, np.float64(0.5))
    assert expected.any()
    assert torch.equal(got, expected)
