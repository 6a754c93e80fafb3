"""The one route of a call: what later layers skip, what they must not, and what autograd hears."""

import pickle
import weakref
from dataclasses import replace

import pytest
import torch

import kvgrove as kg
from kvgrove.attn import dispatch
from kvgrove.attn.plan.plan import unwrap
from tests.attn.scenes import Model, make_scene, samples

PLAIN, MLA = Model((2, 1), 32, sinks=True), Model((2, 1), 64, rope=32)
either_op = pytest.mark.parametrize("model", [PLAIN, MLA], ids=["attention", "mla_attention"])
pytestmark = pytest.mark.usefixtures("small_gpu")


def small_scene(device, model=PLAIN, **changes):
    return make_scene(*samples(32, [3, 9]), 1, device, model, **changes)


@pytest.fixture
def checks(monkeypatch):
    """A list that grows with each call that is checked."""
    seen, check = [], dispatch.check_args
    monkeypatch.setattr(dispatch, "check_args", lambda *given: seen.append(1) or check(*given))
    return seen


@either_op
def test_a_later_layer_skips_the_checks_and_uses_its_own_tensors(device, model, checks):
    first = small_scene(device, model)
    second = replace(first, q=-first.q, k=2 * first.k)
    second.v = -first.v if model.rope is None else second.k[..., :32]
    second.options = {k: -v if torch.is_tensor(v) else v for k, v in first.options.items()}
    plan = first.plan()
    first.check(plan)
    second.check(plan)
    assert len(checks) == 1
    for bad in (second.k[:2], second.k.to("meta")):
        with pytest.raises(ValueError, match=r"has only 2 blocks|must be on device"):
            replace(second, k=bad).run(plan)


@pytest.mark.parametrize("name", ["scale", "softcap", "k_scale"])
def test_a_number_in_a_tensor_on_the_host_is_read_anew(device, name):
    scene, number = small_scene(device, fp8=torch.float8_e4m3fn), torch.tensor(0.5)
    plan = scene.plan()
    scene.run(plan, **{name: number})
    out, _ = scene.run(plan, **{name: number.fill_(0.25)})
    assert torch.equal(out, scene.run(**{name: 0.25})[0])


@pytest.mark.parametrize("odd", [{"scale": -0.3}, {"scale": 0}, {"sinks": "strided"}])
def test_a_call_that_needs_copies_makes_them_every_time(device, odd):
    scene = small_scene(device)
    odd = {"sinks": torch.arange(4.0, device=device)[::2]} if "sinks" in odd else odd
    plan = scene.plan()
    assert all(map(torch.equal, scene.run(plan, **odd), scene.run(plan, **odd)))


def test_a_plan_keeps_no_tensor_of_a_call_and_needs_no_collector(device):
    scene = small_scene(device)
    plan = scene.plan()
    out, _ = scene.run(plan, out=torch.empty_like(scene.q))
    held = [weakref.ref(each) for each in (out, scene.q, scene.k, scene.options["sinks"])]
    del scene, out
    assert not any(each() is not None for each in held)
    buffer = weakref.ref(unwrap(plan).buffer)
    del plan
    assert buffer() is None


@either_op
@pytest.mark.parametrize("cache", ["k", "v"])
def test_out_may_not_overlap_a_cache_even_in_a_later_layer(device, model, cache):
    scene = small_scene(device, model)
    plan, before = scene.plan(), getattr(scene, cache).clone()
    inside = getattr(scene, cache)[1, :4, 0, -32:].view(2, 2, 32)
    scene.run(plan, out=inside.new_empty_strided(inside.shape, inside.stride()))
    with pytest.raises(ValueError, match="out must not overlap the caches"):
        scene.run(plan, out=inside)
    torch.testing.assert_close(getattr(scene, cache), before, atol=0, rtol=0, equal_nan=True)


def test_a_plan_that_has_been_used_can_be_pickled(device):
    scene = small_scene(device)
    plan = scene.plan()
    expected = scene.run(plan)
    assert all(map(torch.equal, scene.run(pickle.loads(pickle.dumps(plan))), expected))


def test_out_may_interleave_with_the_caches(device):
    q, k, v = torch.randn(16, 3, 1, 32, device=device).unbind(1)
    heads = {"num_q_heads": 1, "num_kv_heads": 1, "head_dim": 32, "block_size": 16}
    plan = kg.plan([[0]], [16], query_lens=[16], **heads, device=device)
    expected = kg.attention(q, k[None], v[None], plan)
    assert torch.equal(kg.attention(q, k[None], v[None], plan, out=q), expected)


class TestBackward:
    @pytest.fixture(autouse=True)
    def poisoned_memory(self):
        """In place of the usual one, whose patches the compiler cannot trace."""
        torch._dynamo.reset()

    @pytest.fixture(params=["eager", "compiled"])
    def mode(self, request):
        if request.param == "eager":
            return lambda function: function
        return torch.compile(fullgraph=True, backend="aot_eager")

    @either_op
    @pytest.mark.parametrize("with_out", [False, True])
    def test_attention_runs_forward_and_raises_in_backward(self, device, mode, model, with_out):
        scene = small_scene(device, model)
        plan, q = scene.plan(), scene.q
        expected = scene.run(plan)

        @mode
        def layer(weight):
            scene.q = q * weight
            return scene.run(plan, out=q.new_zeros(2, 2, 32) if with_out else None)

        for index in range(2):  # the output, then in a later layer the LSE
            weight = q.new_ones(()).requires_grad_()
            results = layer(weight)
            assert all(map(torch.equal, results, expected))
            with pytest.raises(NotImplementedError, match="attention has no gradient"):
                (weight + results[index]).sum().backward()

    @pytest.mark.parametrize("name", ["k", "v", "sinks"])
    def test_any_input_that_wants_a_gradient_counts(self, device, name):
        scene = small_scene(device)
        plan = scene.plan()
        assert not scene.run(plan)[0].requires_grad
        (scene.options[name] if name == "sinks" else getattr(scene, name)).requires_grad_()
        with torch.no_grad():
            assert not scene.run(plan)[0].requires_grad
        with pytest.raises(NotImplementedError, match="attention has no gradient"):
            scene.run(plan)[0].sum().backward()

    def test_what_out_held_is_known_to_be_gone(self, device):
        scene = small_scene(device)
        plan, out = scene.plan(), torch.ones_like(scene.q)
        for _ in range(2):
            loss = (out * out.new_ones(()).requires_grad_()).sum()
            scene.run(plan, out=out)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()

    @pytest.mark.parametrize("index", [0, 1])
    def test_merge_states_runs_forward_and_raises_in_backward(self, device, mode, index):
        states = [torch.ones(2, 2, 32, device=device), torch.zeros(2, 2, device=device)] * 2
        expected = kg.merge_states(*states)
        states[index] = states[index].clone().requires_grad_()
        merged = mode(kg.merge_states)(*states)
        assert all(map(torch.equal, merged, expected))
        with pytest.raises(NotImplementedError, match="merge_states has no gradient"):
            merged[index].sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_captured_plan_outlives_its_handle(calls_before):
    scene = make_scene(*samples(512, [40, 7]), 1, "cuda")
    expected, _ = scene.check()
    plan, graph = scene.plan(), torch.cuda.CUDAGraph()
    for _ in range(calls_before):
        scene.run(plan)
    with torch.cuda.graph(graph):
        out, _ = scene.run(plan)
    buffer = weakref.ref(unwrap(plan).buffer)
    del plan
    assert buffer() is not None
    graph.replay()
    assert torch.equal(out, expected)
