"""Batches that take the model's own path, and models that are refused."""

import peft
import pytest
import torch
import transformers

import kvgrove as kg
from tests.tiny import TokenShift, random_tokens, stir, tiny
from tests.training.batches import ROWS, logits_alone, logits_of, padded, padding_free

IDS = torch.tensor([ROWS[0]] * 2)
COLUMNS = torch.arange(IDS.shape[1])
UNSHARED = [random_tokens(5 + 4 * row, row) for row in range(4)]
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


def assert_falls_back(model, reason, **inputs):
    torch.manual_seed(0)
    expected = model(**inputs).logits
    torch.manual_seed(0)
    with kg.share_prefixes(model) as handle:
        assert torch.equal(model(**inputs).logits, expected)
    assert handle.stats.fallbacks == {reason: 1}
    assert handle.stats.computed_tokens == handle.stats.tokens > 0


@pytest.mark.parametrize(
    ("reason", "inputs"),
    [
        ("it shares too little", padded(UNSHARED, "left")),
        (
            "it shares too little",
            {"input_ids": torch.tensor([[1, *ROWS[0]], [1, 2, *ROWS[0][1:]]])},
        ),
        ("it uses a KV cache", {"use_cache": True}),
        ("it has no input_ids", {"input_ids": None, "inputs_embeds": torch.ones(2, 5, 64)}),
        ("it has output_attentions", {"output_attentions": True}),
        ("it has is_causal", {"is_causal": False}),
        ("attention_mask does more than mark padding", {"attention_mask": 1 + IDS % 2}),
        (
            "attention_mask does more than mark padding",
            {"attention_mask": torch.zeros(2, 1, 25, 25)},
        ),
        ("position_ids jump within a row", {"position_ids": 2 * COLUMNS[None]}),
        (
            "position_ids jump within a row",
            {"position_ids": COLUMNS[None] % 9, "attention_mask": torch.ones_like(IDS)},
        ),
        (
            "cu_seq_lens_q marks other rows than position_ids",
            {"cu_seq_lens_q": torch.tensor([0, 9, 50])},
        ),
    ],
)
def test_inputs(reason, inputs):
    assert_falls_back(tiny("llama"), reason, **{"input_ids": IDS} | inputs)


def test_padding_counts_towards_the_saving():
    model = tiny("llama")
    with kg.share_prefixes(model) as handle:
        model(**padded([[1, *ROWS[0]], [1, 2, 3]]))
    assert (handle.stats.tokens, handle.stats.computed_tokens) == (29, 28)


def test_token_types():
    assert_falls_back(tiny("gpt2"), "it has token_type_ids", input_ids=IDS, token_type_ids=0 * IDS)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_attention_dropout_while_training(family):
    model = tiny(family, attention_dropout=0.1)
    assert_falls_back(model.train(), "attention has dropout", input_ids=IDS)
    with kg.share_prefixes(model.eval()) as handle:
        model(IDS)
    assert handle.stats.computed_tokens == 25


def test_padding_free_rows_stay_apart_on_the_models_own_path():
    model = tiny("llama", attention_dropout=1e-9).train()
    expected = logits_alone(model)
    with kg.share_prefixes(model) as handle:
        torch.testing.assert_close(logits_of(model, padding_free()), expected)
    assert handle.stats.fallbacks == {"attention has dropout": 1}


@pytest.mark.parametrize(("family", "side"), [("gpt2", "left"), ("llama", "middle")])
def test_padding_moves_no_token_on_the_models_own_path(family, side):
    """Or a policy with dropout would have other positions than its reference, which has none."""
    rare = {"attention_dropout": 1e-9, "attn_pdrop": 1e-9, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
    model = tiny(family, **rare).train()
    expected = logits_alone(model)
    with kg.share_prefixes(model) as handle:
        torch.testing.assert_close(logits_of(model, padded(side=side)), expected)
    assert handle.stats.fallbacks == {"attention has dropout": 1}


def test_a_replica_of_data_parallel():
    model = tiny("llama")
    expected, handle = model.model(IDS)[0], kg.share_prefixes(model)
    assert torch.equal(model.model._replicate_for_data_parallel()(IDS)[0], expected)
    assert handle.stats.fallbacks == {"it runs under DataParallel": 1}


def test_function_transforms():
    def loss(weights, ids):
        inputs = {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
        return torch.func.functional_call(model, weights, (), inputs).loss

    def derivatives():
        tangent = torch.func.jvp(lambda each: loss(each, IDS), (weights,), (weights,))[1]
        return tangent, torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, IDS[:, None])

    model = tiny("llama")
    weights = model.state_dict()
    expected, handle = derivatives(), kg.share_prefixes(model)
    torch.testing.assert_close(derivatives(), expected)
    assert handle.stats.fallbacks == {"it is traced or transformed": 2}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_does_not_keep_the_tokens_of_its_example():
    model = tiny("llama", use_cache=False, return_dict=False).model
    expected = model(IDS + 1)
    kg.share_prefixes(model)
    torch.testing.assert_close(torch.jit.trace(model, IDS, check_trace=False)(IDS + 1), expected)
    torch.testing.assert_close(torch.export.export(model, (IDS,)).module()(IDS + 1), expected)


def test_a_config_that_is_no_longer_causal():
    model = tiny("llama")
    with kg.share_prefixes(model) as handle:
        model.config.is_causal = False
        got = model(IDS).logits
    assert torch.equal(got, model(IDS).logits)
    assert handle.stats.fallbacks == {"it has is_causal": 1}


def test_other_dropout_draws_one_mask_for_a_shared_token():
    model = tiny("gpt2", attn_pdrop=0.0).train()
    kg.share_prefixes(model)
    first, second = model(IDS).logits, model(IDS).logits
    assert torch.equal(first[0], first[1])
    assert not torch.equal(first, second)


def test_neftune():
    model = tiny("llama").train()
    transformers.integrations.neftune.activate_neftune(model, 5.0)
    assert_falls_back(model, "NEFTune's noise depends on the batch's width", input_ids=IDS)


def test_an_adapter_for_each_row():
    model = stir(peft.get_peft_model(tiny("llama"), peft.LoraConfig(task_type="CAUSAL_LM"))).eval()
    names = ["default", "__base__"]
    assert_falls_back(model, "adapters are chosen by row", input_ids=IDS, adapter_names=names)


@pytest.mark.parametrize(
    "rope", [_LONGROPE | {"original_max_position_embeddings": 20}, {"rope_type": "dynamic"}]
)
def test_rope_that_follows_the_longest_row(rope):
    rope = rope | {"rope_theta": 1e4, "factor": 1.0}
    model = tiny("llama", rope_parameters=rope, max_position_embeddings=20)
    assert_falls_back(model, "RoPE's frequencies differ between rows", **padded())
    rows = [random_tokens(18, 1), random_tokens(20, 2)]  # only their padding goes further
    expected = logits_alone(model, rows)
    with kg.share_prefixes(model):
        torch.testing.assert_close(logits_of(model, padded(rows)), expected)


@pytest.mark.parametrize(
    ("family", "batch"),
    [
        ("gpt2", padded(UNSHARED, "left")),
        ("mistral", padded(UNSHARED, "middle")),
        ("qwen3_next", padded(UNSHARED, "left")),
        ("qwen3_next", padding_free(UNSHARED)),
    ],
)
def test_a_row_has_the_same_result_however_little_is_shared(family, batch):
    model = tiny(family)
    expected = logits_alone(model, UNSHARED)
    kg.share_prefixes(model)
    torch.testing.assert_close(logits_of(model, batch), expected)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("bloom", {}, "BloomForCausalLM: transformers does not let its attention be replaced"),
        ("mamba", {}, "MambaForCausalLM: "),
        ("llama4_text", {"intermediate_size_mlp": 32}, "layers of type chunked_attention"),
    ],
)
def test_a_model_that_can_never_share_is_refused_by_name(family, changes, reason):
    with pytest.raises(ValueError, match=reason):
        kg.share_prefixes(tiny(family, **changes))


def test_a_window_that_is_only_in_the_mask_is_refused_however_long():
    backbone = tiny("phimoe", sliding_window=200, num_local_experts=2).model
    with pytest.raises(ValueError, match="PhimoeModel: its mask has a window of 200"):
        kg.share_prefixes(backbone)


def test_a_model_without_its_weights_is_checked_at_its_first_call():
    model = tiny("phimoe", sliding_window=200, num_local_experts=2)
    weights = model.state_dict()
    kg.share_prefixes(model.to("meta"))
    model.to_empty(device="cpu").load_state_dict(weights)
    with pytest.raises(ValueError, match="its mask has a window of 200"):
        model(IDS)


def test_prompt_tuning_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="its adapter uses prompt tuning"):
        kg.share_prefixes(peft.get_peft_model(tiny("llama"), config))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_that_mixes_tokens_fails_the_check_and_the_model_is_left_as_it_was(dtype):
    def smooth(module, args, out):
        return out + out.roll(1, 1)

    model = tiny("llama").to(dtype).train()
    model.model.layers[0].mlp.register_forward_hook(smooth)
    with pytest.raises(
        ValueError, match=r"off by .* times its rounding. .* smooth on model.layers"
    ):
        kg.share_prefixes(model)
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())


def steer_last(module, args, out):
    out[:, -1] += 3


def steer_first_input(module, args):
    return args[0] + 3 * (torch.arange(args[0].shape[1]) == 0)[:, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hook_on_one_column_fails_the_check(dtype):
    model = tiny("llama").to(dtype)
    model.model.layers[0].mlp.register_forward_hook(steer_last)
    with pytest.raises(ValueError, match=r"off by .* steer_last on model.layers.0.mlp"):
        kg.share_prefixes(model)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("kind", "hook"), [("forward", steer_last), ("forward_pre", steer_first_input)]
)
def test_a_later_hook_is_checked_too(kind, hook, mode):
    model = tiny("llama")
    expected = model(IDS).logits
    kg.share_prefixes(model)
    with getattr(model.model.layers[0].mlp, f"register_{kind}_hook")(hook), mode():
        model.generate(IDS, max_new_tokens=1)  # which packs nothing
        for _ in range(2):
            with pytest.raises(ValueError, match=f"off by .* {hook.__name__} on layers.0.mlp"):
                model(IDS)
    torch.testing.assert_close(model(IDS).logits, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_of_zero_hides_nothing_from_the_check(dtype):
    """The gate's gradient would be wrong from the first step."""
    model, shift = tiny("llama"), TokenShift()
    layer = model.model.layers[0]
    layer.mlp, gate = torch.nn.Sequential(layer.mlp, shift), shift.gate
    with pytest.raises(ValueError, match="its hidden states are off by"):
        kg.share_prefixes(model.to(dtype))
    assert shift.gate is gate
    shift.forward = lambda x: x + shift.gate * x
    kg.share_prefixes(model)
    assert shift.gate is gate
    assert gate == 0


def test_but_one_that_fsdp_has_marked_gets_no_stand_in():
    model, seen = tiny("llama"), set()
    norm = model.model.norm
    norm.gate = torch.nn.Parameter(torch.zeros(3))
    norm.gate._fsdp_flattened = True
    norm.register_forward_hook(lambda module, args, out: seen.add(id(module.gate)))
    kg.share_prefixes(model)
    assert seen == {id(norm.gate)}


def test_a_later_forward_is_checked_too():
    model = tiny("llama")
    kg.share_prefixes(model)
    model.model.layers[0].mlp.forward = lambda states: states.roll(1, 1)
    with pytest.raises(ValueError, match=r"off by .* <lambda> on layers.0.mlp"):
        model(IDS)


def test_it_takes_only_a_model():
    with pytest.raises(TypeError, match="model must be or hold a transformers model, got str"):
        kg.share_prefixes("gpt2")
