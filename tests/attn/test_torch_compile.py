"""The attention ops under torch.compile."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import kvgrove as kg
from kvgrove.attn import dispatch
from kvgrove.attn.plan.plan import unwrap
from tests.attn.scenes import Model, make_scene, samples

MODELS = {
    "plain": Model(),
    "everything": Model(v_dim=32, fp8=torch.float8_e4m3fn, softcap=5.0, sinks=True, window=40),
    "mla": Model((4, 1), 96, rope=32),
}
pytestmark = pytest.mark.usefixtures("small_gpu")


@pytest.fixture(autouse=True)
def poisoned_memory():
    """In place of the usual one, whose patches the compiler cannot trace."""
    torch._dynamo.reset()


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_a_whole_graph_gives_the_eager_bits(device, model):
    scene = make_scene(*samples(64, [3, 20]), [2, 1], device, model)

    def layer(plan):
        out, lse = scene.run(plan)
        return kg.merge_states(out, lse, -out, lse - 1)

    plan = scene.plan()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(plan), layer(plan)))


def test_new_batches_and_a_slice_for_the_output_under_inductor(device):
    def layer(q, k, v, plan, room):
        kg.attention(q, k, v, plan, out=room[len(q) : 2 * len(q)])

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for rows in range(2, 8):
        scene = make_scene(*samples(16 * rows, [rows] * rows), 1, device)
        room = scene.q.new_zeros(20, 8, 64)
        compiled(scene.q, scene.k, scene.v, scene.plan(), room)
        assert torch.equal(room[rows : 2 * rows], scene.run()[0])
        assert not room[:rows].any()
    assert counter.frame_count <= 2


def test_numpy_scalars_and_planning_inside_a_compiled_function(device):
    scene = make_scene([[0]], [9], 1, device)
    planner = scene.planner()

    def layer(scale):
        plans = scene.plan(), planner.plan(*scene.indices())
        return [kg.attention(scene.q, scene.k, scene.v, plan, scale)[0] for plan in plans]

    scale = 1 / np.sqrt(64)
    assert all(map(torch.equal, torch.compile(layer, backend="aot_eager")(scale), layer(scale)))


def test_a_compiled_call_is_still_checked(device):
    scene = make_scene([[5]], [3], 1, device)
    compiled = torch.compile(kg.attention, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="uses block id 5, but k_cache has only 2 blocks"):
        compiled(scene.q, scene.k[:2], scene.v, scene.plan())


@pytest.mark.parametrize("mla", [False, True])
def test_opcheck(device, mla):
    scene = make_scene(*samples(64, [3, 20]), [2, 1], device, MODELS["mla" if mla else "plain"])
    tensors, plan = [scene.q, scene.k.nan_to_num(), scene.v.nan_to_num()], scene.plan()
    if mla:
        tensors = [*tensors[0].split([64, 32], -1), *tensors[1][:, :, 0].split([64, 32], -1)]
    out, lse = scene.run(plan)
    options = (lse[0].clone(), [None, torch.tensor(9.0), None, None], 0.1, None, None, None)
    arguments = (tensors, unwrap(plan).buffer, unwrap(plan).numbers, *options, out, lse)
    torch.library.opcheck(dispatch.attention_op, arguments)
    torch.library.opcheck(dispatch.merge_op, (out, lse, -out, lse - 1))
