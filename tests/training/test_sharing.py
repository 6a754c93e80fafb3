import gc
import pickle
from copy import deepcopy

import peft
import pytest
import torch
import transformers

import kvgrove as kg
from tests.tiny import FAMILIES, HYBRIDS, logprob_errors, sampled, stir, tiny, tiny_if_supported
from tests.training.batches import (
    DISTINCT,
    ROWS,
    TOKENS,
    assert_same,
    gradients,
    logits_alone,
    logits_of,
    loss_of,
    outcome,
    padded,
    padding_free,
)

NO_DROPOUT = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)
MORE = {
    "gpt2": NO_DROPOUT,
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "sliding_window": 8},
    "gemma3": {},
    "opt": {"ffn_dim": 32, "word_embed_proj_dim": 64, "dropout": 0.0},
}


def hooks_on(model):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())


def assert_shares(model, batch=None):
    expected = outcome(model, logits_alone(model))
    with kg.share_prefixes(model) as handle:
        assert_same(outcome(model, logits_of(model, batch or padded(side="both"))), expected)
    assert (handle.stats.tokens, handle.stats.computed_tokens) == (TOKENS, DISTINCT)


@pytest.mark.parametrize("family", FAMILIES | HYBRIDS | MORE)
def test_each_family_gives_the_logits_and_gradients_of_each_row_alone(family):
    assert_shares(tiny_if_supported(family, **MORE.get(family, {})).train())


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_on_the_kernels(device, family):
    assert_shares(tiny(family).to(device))


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
@pytest.mark.parametrize("side", ["left", "right", "middle", "numbered", "none"])
def test_any_padding(family, side):
    batch = padding_free() if side == "none" else padded(side=side.replace("numbered", "left"))
    if side == "numbered":
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_shares(tiny(family), batch)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_a_row_that_overflows_leaves_the_others_as_they_were(family):
    model, rows = tiny(family), [[7, 8, 9, 10], [7, 8, 9, 11, 12], [7, 8, 9, 13, 14], [15, 16]]
    expected = logits_alone(model, rows[:1] + rows[2:])
    with kg.share_prefixes(model) as handle, torch.no_grad():
        embedding = model.get_input_embeddings()
        embedding.weight = torch.nn.Parameter(
            embedding.weight.index_fill(0, torch.tensor(11), torch.inf)
        )
        before, broken, after = logits_of(model, padded(rows)).split([4, 5, 7])
    assert not handle.stats.fallbacks
    assert broken[3:].isnan().all()
    torch.testing.assert_close(torch.cat([before, after]), expected)


def test_the_layers_see_each_distinct_token_once():
    model, seen = tiny("llama"), []
    kg.share_prefixes(model)
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, out: seen.append(out.shape[:2]))
    model(**padded())
    assert seen == [(1, DISTINCT)]


def test_a_later_layer_and_a_later_hook_that_treats_all_tokens_alike():
    model = tiny("llama").train()
    model.set_attn_implementation("sdpa")
    before, layers = hooks_on(model), model.model.layers
    with kg.share_prefixes(model) as handle:
        layers[1] = type(layers[0])(model.config, 1)
        model(**padded())
        model.gradient_checkpointing_enable({"use_reentrant": False})
        layers[0].mlp.register_forward_hook(lambda module, args, out: out + 1)
        got = outcome(model, logits_of(model, padded()))
    assert_same(got, outcome(model, logits_alone(model)))
    assert handle.stats.computed_tokens == 2 * DISTINCT
    gc.collect()
    assert hooks_on(model) == before + 2  # the second is checkpointing's


def test_a_collators_padding_free_batch_has_the_loss_of_its_rows():
    model = tiny("llama")
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    rows = padded()
    labels = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    expected = model(**rows, labels=labels).loss
    with kg.share_prefixes(model) as handle:
        got = model(**collate([{"input_ids": row} for row in ROWS])).loss
    torch.testing.assert_close(got, expected)
    assert handle.stats.computed_tokens == DISTINCT


def test_equal_tokens_at_other_positions_are_not_shared():
    model, ids = tiny("gpt2"), torch.tensor([ROWS[0]] * 3)
    batch = {"input_ids": ids, "position_ids": torch.arange(25) + torch.tensor([[5], [0], [5]])}
    expected = logits_of(model, batch)
    with kg.share_prefixes(model) as handle:
        torch.testing.assert_close(logits_of(model, batch), expected)
    assert handle.stats.computed_tokens == 50


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_next"])
def test_checkpointing_replays_each_pass_with_its_own_tree_even_after_removal(family, reentrant):
    model = tiny(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    parts, before = (ROWS, [ROWS[0], ROWS[2]], [ROWS[1]]), hooks_on(model)
    expected = gradients(model, sum(loss_of(logits_alone(model, rows)) for rows in parts))
    with kg.share_prefixes(model) as handle:
        loss = sum(loss_of(logits_of(model, padded(rows))) for rows in parts)
    assert_same(gradients(model, loss), expected)
    assert handle.stats.fallbacks == {"it shares too little": 1}
    del loss
    gc.collect()
    assert hooks_on(model) == before


def test_under_autocast_the_error_is_the_models_own():
    model = tiny("qwen3").train()
    exact = outcome(model, logits_alone(model))
    with torch.autocast("cpu", torch.bfloat16):
        own = logits_alone(model)
    own = outcome(model, own)
    with torch.autocast("cpu", torch.bfloat16), kg.share_prefixes(model):
        ours = logits_of(model, padded())
    for name, got in outcome(model, ours).items():
        assert (got - exact[name]).norm() <= 2 * (own[name] - exact[name]).norm(), name


def test_a_model_that_runs_only_under_autocast():
    model = tiny("llama").bfloat16()
    model.model.layers[0].input_layernorm.float()
    handle = kg.share_prefixes(model)
    with torch.autocast("cpu", torch.bfloat16):
        ours, own = logits_of(model, padded()), logits_alone(model)
    assert_same(outcome(model, ours), outcome(model, own), 0.05)
    assert handle.stats.fallbacks.total() == len(ROWS)


@pytest.mark.parametrize("options", [{}, {"layer_replication": [(0, 2), (1, 2)]}])
def test_lora(options):
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
    model = stir(peft.get_peft_model(tiny("llama"), config)).train()
    assert_shares(model)
    results = kg.LLM(model, num_blocks=8).generate([ROWS[0]], sampled(logprobs=3))
    assert logprob_errors(model, results).max() < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_the_auxiliary_loss_counts_a_shared_token_once_for_each_row(family):
    model, batch = tiny(family, output_router_logits=True).train(), padded()
    expected = model(**batch).aux_loss
    expected = {"loss": expected, **gradients(model, expected)}
    with kg.share_prefixes(model) as handle:
        got = model(**batch).aux_loss
    assert_same({"loss": got, **gradients(model, got)}, expected)
    assert handle.stats.computed_tokens == DISTINCT


@pytest.mark.parametrize("family", ["llama", "gemma3n_text"])
def test_a_backbone_returns_hidden_states_in_the_shape_of_the_batch(family):
    backbone, ids = tiny(family).model, torch.tensor([ROWS[0][:20], ROWS[4]])
    options = {"output_hidden_states": True, "return_dict": False, "use_cache": False}
    expected = backbone(ids, **options)
    with kg.share_prefixes(backbone) as handle:
        torch.testing.assert_close(backbone(ids, **options), expected)
    assert handle.stats.computed_tokens == 21


def test_a_backbone_that_keeps_only_the_last_tokens_keeps_those_of_each_row():
    model, batch = tiny("gemma4_text"), padded(side="left")
    expected = model(**batch, logits_to_keep=2).logits
    with kg.share_prefixes(model) as handle:
        got = model(**batch, logits_to_keep=2).logits
    assert_same({"logits": got}, {"logits": expected})
    assert handle.stats.computed_tokens == DISTINCT


def test_a_reward_model():
    model = transformers.AutoModelForSequenceClassification.from_config(tiny("qwen3").config)
    expected = model(**padded()).logits
    with kg.share_prefixes(model) as handle:
        torch.testing.assert_close(model(**padded()).logits, expected)
    assert handle.stats.computed_tokens == DISTINCT


def test_several_steps_of_training_stay_together():
    models = tiny("llama").train(), tiny("llama").train()
    kg.share_prefixes(models[1])
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for _ in range(5):
            gradients(model, loss_of(logits_of(model, padded())))
            optimizer.step()
    assert_same(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_compiled_model(checkpointed):
    model = tiny("llama", num_hidden_layers=1).train()
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    expected = outcome(model, logits_alone(model))
    compiled = torch.compile(model, backend="eager")
    handle = kg.share_prefixes(compiled)
    assert_same(outcome(model, logits_of(compiled, padded())), expected)
    assert handle.stats.computed_tokens == DISTINCT


def test_generate_and_the_engine_still_work():
    model, ids = tiny("llama"), torch.tensor([ROWS[0]] * 2)
    expected = model.generate(ids, max_new_tokens=4)
    llm = kg.LLM(model, num_blocks=16)
    llm.generate([ROWS[0]], sampled())
    handle = kg.share_prefixes(model)
    assert torch.equal(model.generate(ids, max_new_tokens=4), expected)
    assert handle.stats.tokens == handle.stats.computed_tokens == 2 * (25 + 3)
    model(**padded())
    results = llm.generate([ROWS[0]], sampled(n=2, logprobs=3))
    assert results[0].num_cached_tokens == 16
    assert logprob_errors(model, results).max() < 1e-4


def test_a_decoding_loop_is_told_that_it_has_no_cache():
    model, ids = tiny("llama"), torch.tensor([ROWS[0]] * 2)
    kg.share_prefixes(model)
    with pytest.raises(ValueError, match="keeps no KV cache: for one, call it with use_cache=True"):
        model(ids[:, :1], past_key_values=model(ids).past_key_values)
    assert model(ids, use_cache=True).past_key_values.get_seq_length() == 25


def test_a_model_has_one_handle_and_a_copy_has_its_own():
    model = tiny("llama")
    handle = kg.share_prefixes(model)
    assert kg.share_prefixes(model) is handle
    for copied in (deepcopy(model), pickle.loads(pickle.dumps(model))):
        copied(**padded())
        with kg.share_prefixes(copied) as own:
            assert own.stats.computed_tokens == DISTINCT
        assert hooks_on(copied) == 0
    assert handle.stats.tokens == 0
    model(**padded())
    assert handle.stats.computed_tokens == DISTINCT


def test_an_interrupt_leaves_the_models_own_path_as_it_was():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = tiny("llama")
    expected = logits_alone(model)
    kg.share_prefixes(model)
    projection = model.model.layers[0].self_attn.o_proj
    with projection.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(**padded())
    assert torch.equal(logits_alone(model), expected)
