"""The engine computes what the caller's model would compute now."""

import gc
import logging
import sys
import threading
from array import array
from ctypes import c_double
from functools import partial, wraps
from types import MappingProxyType, MethodType, ModuleType, SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import prune

import kvgrove as kg
from tests.tiny import TokenShift, logprob_errors, random_tokens, sampled, stir, tiny

pytestmark = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
PROMPT = random_tokens(40)
STRENGTH = 1.0


def run(llm, model):
    """How many tokens were cached, once the result is known to be the model's own."""
    (result,) = llm.generate(PROMPT, sampled(n=2, max_tokens=4, logprobs=20))
    assert logprob_errors(model, [result]).max() < 2e-4
    return result.num_cached_tokens


@torch.no_grad()
def logits_of(model):
    return model(torch.tensor([PROMPT], device=model.device), use_cache=False).logits[0, -1, :256]


def assert_follows(model, change, llm=None):
    llm = llm or kg.LLM(model, num_blocks=16)
    assert (run(llm, model), run(llm, model)) == (0, 32)
    before = logits_of(model)
    change(model)
    assert (logits_of(model) - before).abs().max() > 2e-3, "the change is too small to show"
    assert (run(llm, model), run(llm, model)) == (0, 32)


def layer(model, index=0):
    return model.model.layers[index]


def fused_optimizer_step(model):
    tokens = torch.tensor([PROMPT], device=model.device)
    model(tokens, labels=tokens).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()


def swap_two_rows(model):
    weight = layer(model).self_attn.v_proj.weight.data
    weight[[0, 1]] = weight[[1, 0]]


def load(model, assign):
    state = {name: value * 1.1 for name, value in model.state_dict().items()}
    model.load_state_dict(state, assign=assign)


def wrap_in_a_closure(module, factor=2):
    old = module.forward

    @wraps(old)
    def forward(*args, **kwargs):
        return scaled(old(*args, **kwargs), factor)

    module.forward = forward


def wrap_through_a_global(model):
    script = "old = model.forward\nmodel.forward = lambda *a, **k: scaled(old(*a, **k), 2)"
    exec(script, {"__name__": "__main__", "model": model, "scaled": scaled})


class Wrapper:
    def __init__(self, module):
        self.old = module.forward

    def __call__(self, *args, **kwargs):
        return scaled(self.old(*args, **kwargs), 2)


def wrap_in_a_partial(module):
    module.forward = partial(lambda old, *a, **k: scaled(old(*a, **k), 2), module.forward)


def wrap_around_autocast(model):
    model._original_forward = model.forward
    off = torch.autocast(model.device.type, enabled=False)
    model.forward = MethodType(off(type(model).forward), model)
    wrap_in_a_closure(model)


def scaled(out, factor):
    if isinstance(out, tuple):
        return (out[0] * factor, *out[1:])
    return out * factor if torch.is_tensor(out) else type(out)(logits=out.logits * factor)


def hook(path):
    return lambda m: m.get_submodule(path).register_forward_hook(lambda _, a, out: scaled(out, 2))


def hook_by_identity(model):
    factors = {layer(model).mlp: 3}
    layer(model).mlp.register_forward_hook(lambda module, args, out: out * factors[module])


def turn_the_other_way(module, args, kwargs):
    cos, sin = kwargs["position_embeddings"]
    return args, kwargs | {"position_embeddings": (cos, -sin)}


def add_lora(model, name="default", **settings):
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    config = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **settings)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model
    return peft.get_peft_model(model, config, name)


CHANGES = {
    "a fused optimizer step": fused_optimizer_step,
    "a write through data": lambda m: layer(m).self_attn.k_proj.weight.data.neg_(),
    "one weight": lambda m: layer(m).self_attn.v_proj.weight.data[3, 5:6].add_(2),
    "two rows swapped": swap_two_rows,
    "weights loaded": partial(load, assign=False),
    "weights assigned": partial(load, assign=True),
    "a buffer": lambda m: m.model.rotary_emb.inv_freq.mul_(0.5),
    "a cast there and back": lambda m: m.bfloat16().float(),
    "a scale": lambda m: setattr(layer(m).self_attn, "scaling", 1.0),
    "an epsilon": lambda m: setattr(layer(m).input_layernorm, "variance_epsilon", 0.1),
    "the epsilon of one head norm": lambda m: vars(layer(m).self_attn.q_norm).update(
        variance_epsilon=1.0
    ),
    "the config": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "a module": lambda m: setattr(layer(m).mlp, "act_fn", nn.Tanh()),
    "a layer run twice": lambda m: m.model.layers.__setitem__(1, layer(m)),
    "the vocabulary": lambda m: (m.resize_token_embeddings(400, mean_resizing=False), load(m, 0)),
    "a hook on attention": hook("model.layers.0.self_attn"),
    "a hook on a norm": hook("model.layers.1.input_layernorm"),
    "a hook on a head norm": hook("model.layers.0.self_attn.k_norm"),
    "a hook on a projection": hook("model.layers.0.self_attn.v_proj"),
    "a hook on the rotation": hook("model.rotary_emb"),
    "a hook that knows its module": hook_by_identity,
    "a hook on a layer's inputs": lambda m: layer(m).register_forward_pre_hook(
        turn_the_other_way, with_kwargs=True
    ),
    "pruning": lambda m: prune.l1_unstructured(layer(m).mlp.up_proj, "weight", 0.7),
    "a closure": wrap_in_a_closure,
    "a closure on attention": lambda m: wrap_in_a_closure(layer(m).self_attn),
    "a global": wrap_through_a_global,
    "an object": lambda m: setattr(m, "forward", Wrapper(m)),
    "a partial": lambda m: wrap_in_a_partial(layer(m)),
    "a closure around autocast": wrap_around_autocast,
    "an adapter": add_lora,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name, place):
    assert_follows(tiny("qwen3").to(place), CHANGES[name])


@pytest.mark.parametrize("target", ["Qwen3RMSNorm.forward", "Qwen3MLP.forward", "rotate_half"])
def test_a_patch_to_transformers_is_followed(target, place, monkeypatch):
    owner, _, name = target.rpartition(".")
    home = transformers.models.qwen3.modeling_qwen3
    owner = getattr(home, owner, home)
    old = getattr(owner, name)
    patch = wraps(old)(lambda *args: 1.5 * old(*args))
    assert_follows(tiny("qwen3").to(place), lambda _: monkeypatch.setattr(owner, name, patch))


@pytest.mark.parametrize("route", ["dict", "object", "tensor", "global", "removal"])
def test_so_is_what_a_hook_reads(route, place, monkeypatch):
    model, table, holder = tiny("llama").to(place), {"by": 1.0}, SimpleNamespace(by=1.0)
    vector = torch.ones(64, device=place)
    handle = layer(model).mlp.register_forward_hook(
        lambda module, args, out: out + table["by"] * holder.by * vector * STRENGTH
    )
    change = {
        "dict": lambda: table.update(by=2.0),
        "object": lambda: setattr(holder, "by", 2.0),
        "tensor": vector.neg_,
        "global": lambda: monkeypatch.setitem(globals(), "STRENGTH", 2.0),
        "removal": handle.remove,
    }[route]
    assert_follows(model, lambda _: change())


def test_so_is_a_hook_on_all_modules(place):
    handles = []

    def double_norms(module, args, out):
        return out * 2 if "Norm" in type(module).__name__ else None

    try:
        register = nn.modules.module.register_module_forward_hook
        assert_follows(tiny("llama").to(place), lambda _: handles.append(register(double_norms)))
    finally:
        for handle in handles:
            handle.remove()


def test_a_hook_that_records_sees_every_step_and_costs_no_cache(place):
    model, counts, last = tiny("llama").to(place), [], {}

    def record(module, args, out):
        counts.append(out.shape[1])
        last["out"] = out

    layer(model).register_forward_hook(record)
    llm = kg.LLM(model, num_blocks=16)
    for expected in ([40, 1, 1, 1], [8, 1, 1, 1]):
        counts.clear()
        llm.generate(PROMPT, sampled(max_tokens=4))
        assert counts == expected


def test_a_hook_sees_eval_mode(place):
    model = tiny("llama").to(place)
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_hook(lambda module, args, out: out + module.training)
    llm = kg.LLM(model.train(), num_blocks=16)
    results = llm.generate(PROMPT, sampled(max_tokens=4, logprobs=20))
    assert embeddings.training
    assert logprob_errors(model.eval(), results).max() < 2e-4


def test_and_so_do_the_modules_that_it_calls(place):
    model = tiny("llama")
    model.steering = nn.Sequential(nn.Linear(64, 64), nn.Dropout())
    layer(model).mlp.register_forward_hook(
        lambda module, args, out: out + model.steering(out) + model.training
    )
    llm = kg.LLM(model.to(place), num_blocks=16, max_num_batched_tokens=64)
    model.train()
    results = llm.generate(PROMPT, sampled(max_tokens=4, logprobs=20))
    assert all(module.training for module in model.modules())
    assert logprob_errors(model.eval(), results).max() < 2e-4


def test_the_order_of_a_hooks_dict_is_followed(place):
    model, scales = tiny("llama").to(place), {"first": 1.0, "second": 3.0}
    layer(model).mlp.register_forward_hook(lambda m, args, out: out * next(iter(scales.values())))
    assert_follows(model, lambda _: scales.update(first=scales.pop("first")))


def test_a_hook_is_replaced_by_one_just_like_it(place):
    model = tiny("llama").to(place)
    llm, lists = kg.LLM(model, num_blocks=16), ([], [])
    for counts in lists:
        with layer(model).register_forward_hook(
            lambda m, a, out, to=counts: to.append(out.shape[1])
        ):
            llm.generate(PROMPT, sampled(max_tokens=2))
    assert lists[0] == lists[1]
    assert lists[1][-2:] == [40, 1]


def test_state_that_a_hook_rewrites_is_followed_too(place):
    model, state = tiny("llama").to(place), SimpleNamespace(vector=torch.ones(64, device=place))

    def steer(module, args, out):
        state.vector = state.vector.clamp(-1, 1)
        return out + state.vector

    layer(model).register_forward_hook(steer)
    llm = kg.LLM(model, num_blocks=16)
    assert [llm.generate(PROMPT)[0].num_cached_tokens for _ in range(2)] == [0, 32]
    state.vector = -state.vector
    assert run(llm, model) == 0


class Settings(dict):
    @property
    def strength(self):
        return STRENGTH


@pytest.mark.parametrize("route", ["property", "attribute", "thread", "array", "functional"])
def test_so_is_state_in_less_usual_places(route, place, monkeypatch):
    model, settings = tiny("llama").to(place), Settings()
    thread, numbers = threading.local(), array("f", [1])
    settings.by = thread.by = 1.0
    layer(model).mlp.register_forward_hook(
        lambda module, args, out: out + settings.strength * settings.by * thread.by * numbers[0]
    )
    change = {
        "property": lambda: monkeypatch.setitem(globals(), "STRENGTH", 2.0),
        "attribute": lambda: setattr(settings, "by", 2.0),
        "thread": lambda: setattr(thread, "by", 2.0),
        "array": lambda: numbers.insert(0, 2),
        "functional": lambda: monkeypatch.setattr(nn.functional, "silu", lambda x: x.relu()),
    }[route]
    assert_follows(model, lambda _: change())


class Schedule(list):
    by = 1.0


@pytest.mark.parametrize(
    "route", ["ctypes", "proxy", "tensor", "objects", "list", "mode", "global", "class"]
)
def test_and_in_any_container_or_an_installed_package(route, place, monkeypatch):
    package = ModuleType("steering")
    package.__file__ = "site-packages/steering.py"
    monkeypatch.setitem(sys.modules, "steering", package)
    exec("BY = 1.0\nclass Settings: by = 1.0\ndef by(): return BY", vars(package))
    table = {"by": 1.0}
    (tagged := torch.ones(1)).by = 1.0
    state, read, change = {
        "ctypes": (c_double(1), lambda x: x.value, lambda x: setattr(x, "value", 2)),
        "proxy": (MappingProxyType(table), lambda x: x["by"], lambda _: table.update(by=2.0)),
        "tensor": (tagged, lambda x: x.by, lambda x: setattr(x, "by", 2.0)),
        "objects": (np.array([table]), lambda x: x[0]["by"], lambda _: table.update(by=2.0)),
        "list": (Schedule(), lambda x: x.by, lambda x: setattr(x, "by", 2.0)),
        "mode": (nn.Identity(), lambda x: 2 - x.training, nn.Module.eval),
        "global": (package.by, lambda x: x(), lambda _: setattr(package, "BY", 2.0)),
        "class": (package.Settings(), lambda x: x.by, lambda x: setattr(type(x), "by", 2.0)),
    }[route]
    model = tiny("llama").to(place)
    layer(model).mlp.register_forward_hook(lambda module, args, out: out * read(state))
    llm = kg.LLM(model, num_blocks=16, max_num_batched_tokens=64)
    assert_follows(model, lambda _: change(state), llm)


@pytest.mark.parametrize("route", ["gradient", "class"])
def test_and_in_a_gradient_or_on_a_class_of_transformers(route, place, monkeypatch):
    model, vector = tiny("llama").to(place), torch.ones(64, device=place, requires_grad=True)
    mlp = layer(model).mlp
    vector.sum().backward()
    monkeypatch.setattr(type(mlp), "by", 1.0, raising=False)
    mlp.register_forward_hook(lambda module, args, out: out + module.by * vector.grad)
    change = {"gradient": vector.grad.neg_, "class": lambda: setattr(type(mlp), "by", 2.0)}[route]
    llm = kg.LLM(model, num_blocks=16, max_num_batched_tokens=64)
    assert_follows(model, lambda _: change(), llm)


@pytest.mark.parametrize("given", ["wrapper", "inner"])
def test_adapters_are_followed(given, place):
    model = add_lora(add_lora(tiny("llama")), "other").to(place).eval()
    llm = kg.LLM(model if given == "wrapper" else model.get_base_model(), num_blocks=16)
    assert_follows(model, lambda m: m.set_adapter("other"), llm)
    with model.disable_adapter():
        assert run(llm, model) == 0
    for change in (model.merge_adapter, model.unmerge_adapter):
        assert run(llm, model) == 0
        change()
    llm.reset_prefix_cache()
    assert_follows(model, stir_adapters, llm)


def stir_adapters(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.mul_(2)


def test_an_adapter_on_the_latent_expansion_counts(place):
    assert_follows(tiny("deepseek_v2").to(place), partial(add_lora, target_modules=["kv_b_proj"]))


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(init_ia3_weights=False),
        peft.LoraConfig(use_dora=True, modules_to_save=["lm_head", "input_layernorm"]),
    ],
    ids=["ia3", "dora"],
)
def test_other_kinds_of_adapter_run(config, place):
    model = stir(peft.get_peft_model(tiny("llama"), config)).to(place).eval()
    assert_follows(model, lambda m: m.base_model.disable_adapter_layers())


def test_what_a_trainer_does_between_calls_costs_no_cache(place):
    model, tokens = tiny("llama").to(place), torch.tensor([PROMPT], device=place)
    llm = kg.LLM(model, num_blocks=16)
    run(llm, model)
    model.train().requires_grad_(False).requires_grad_(True)
    model.config.use_cache, model.generation_config.temperature = False, 0.5
    model(tokens, labels=tokens, output_hidden_states=True).loss.backward()
    model.eval().generate(tokens, max_new_tokens=2, do_sample=True)
    model.load_state_dict(model.state_dict())
    assert run(llm, model) == 32


def test_nor_do_the_constructors_that_torch_compile_puts_on_all_modules(place, monkeypatch):
    llm = kg.LLM(model := tiny("llama").to(place), num_blocks=16)
    run(llm, model)
    construct = torch.nn.Module.__init__
    monkeypatch.setattr(torch.nn.Module, "__init__", lambda *args: construct(*args))
    assert run(llm, model) == 32


def test_nor_does_logging_if_a_hook_has_a_logger(place):
    model, logger = tiny("llama").to(place), logging.getLogger("a hook")
    layer(model).register_forward_hook(lambda *_: logger.debug("a step"))
    llm = kg.LLM(model, num_blocks=16)
    run(llm, model)
    logging.getLogger(f"something else on {place}").info("a new logger")
    assert run(llm, model) == 32


def test_a_cast_or_a_move_is_followed(place):
    model = tiny("llama").bfloat16()
    llm = kg.LLM(model, num_blocks=16)
    llm.generate(PROMPT)
    assert run(llm, model.to(place, torch.float32)) == 0


def test_a_change_that_cannot_be_followed_is_refused_until_it_is_undone(place):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=16)
    run(llm, model)

    def running_sum(module, args, out):
        return out.cumsum(1)

    with layer(model).mlp.register_forward_hook(running_sum):
        for _ in range(2):
            with pytest.raises(ValueError, match=r"off by .* running_sum on model\.layers\.0\.mlp"):
                llm.generate(PROMPT)
    assert run(llm, model) == 0


@pytest.mark.parametrize("route", ["module", "hook"])
def test_so_is_one_that_only_a_weight_brings_out(route, place):
    model, shift = tiny("llama"), TokenShift()
    if route == "module":
        layer(model).mlp = nn.Sequential(layer(model).mlp, shift)
    else:
        layer(model).mlp.gate = shift.gate
        layer(model).mlp.register_forward_hook(lambda m, args, out: TokenShift.forward(m, out))
    llm = kg.LLM(model.to(place), num_blocks=16, max_num_batched_tokens=64)
    for gate in (0, 1e-9):
        shift.gate.data.fill_(gate)
        assert (run(llm, model), run(llm, model)) == (0, 32)
    shift.gate.data.fill_(1)
    with pytest.raises(ValueError, match="logits are off by"):
        llm.generate(PROMPT)


def test_new_weights_need_no_new_check_where_all_code_is_installed(place):
    model = add_lora(tiny("llama")).to(place).eval()
    model.enable_input_require_grads()
    model.forward = MethodType(torch.no_grad()(type(model).forward), model)
    checked = (llm := kg.LLM(model, num_blocks=16))._engine.model
    assert_follows(model, stir_adapters, llm)
    assert llm._engine.model is checked


def test_other_threads_and_the_process_are_left_alone(place):
    model, seen = tiny("llama").to(place), []
    one = torch.ones(1, device=place)

    def elsewhere():
        seen.append((one.item(), gc.isenabled()))

    def hook(module, args):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()

    llm, state = kg.LLM(model, num_blocks=16), torch.get_rng_state()
    llm._engine.model._module.register_forward_pre_hook(hook)  # unseen, so graphs stay on
    llm.generate(PROMPT, sampled(max_tokens=2))
    assert seen == [(1, True)] * (2 if place == "cpu" else 4)
    kg.LLM(model, num_blocks=16)
    assert torch.equal(state, torch.get_rng_state())


def test_a_deleted_layer_is_named_until_the_config_agrees(place):
    model = tiny("llama").to(place)
    llm = kg.LLM(model, num_blocks=16)
    del model.model.layers[-1]
    with pytest.raises(ValueError, match=r"deleted while config\.num_hidden_layers"):
        llm.generate(PROMPT)
    model.config.num_hidden_layers -= 1
    assert run(llm, model) == 0
