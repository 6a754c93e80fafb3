"""Given the same completions, each trainer's losses and weights are those of TRL's own."""

import importlib
import sys

import pytest
import torch
import transformers
import trl
from accelerate import Accelerator, ParallelismConfig
from datasets import Dataset
from peft import LoraConfig

from kvgrove.integrations.trl import GRPOTrainer
from tests.tiny import byte_tokenizer
from tests.trl.runs import (
    GAP,
    assert_same_update,
    dataset,
    logged,
    record,
    reward,
    save_tiny,
    weights,
)

KINDS = ["GRPO", "RLOO", "DPO"]
LORA = {"peft_config": LoraConfig(r=4, lora_alpha=32, target_modules="all-linear")}


def saved(trainer):
    return min(logged(trainer, "sharing/tokens_saved"))


@pytest.mark.parametrize(("kind", "least"), [("GRPO", 0.6), ("RLOO", 0.6), ("DPO", 0.4)])
def test_five_steps_are_trls(build, kind, least):
    trainer = build.beside_trl(kind)
    assert saved(trainer) > least
    if kind != "DPO":
        assert 0 < max(logged(trainer, GAP)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_lora_and_its_base_as_the_reference(build, kind):
    trainer = build.beside_trl(kind, LORA, beta=0.1)
    assert saved(trainer) > 0.4
    if kind != "DPO":
        assert max(logged(trainer, GAP)) < 1e-4


def test_the_policy_the_old_policy_and_the_reference_all_share(build):
    trainer = build.beside_trl(beta=0.1, num_iterations=2, max_steps=2)
    first, second = logged(trainer, "sharing/tokens")
    assert first == 3 * second == 1.5 * logged(trainer, "num_tokens")[0]
    assert saved(trainer) > 0.6


def test_dpo_shares_while_it_precomputes_the_reference(build):
    trainer = build.beside_trl("DPO", precompute_ref_log_probs=True, max_steps=2)
    first, second = logged(trainer, "sharing/tokens")
    assert first > 2 * second
    assert saved(trainer) > 0.4


def test_a_second_trainer_of_a_model_logs_only_its_own_tokens(build):
    first = build("DPO", max_steps=1)
    first.train()
    second = GRPOTrainer(first.model, reward, build(max_steps=1).args, dataset("GRPO"))
    second.train()
    assert 2 * logged(second, "sharing/tokens")[0] == logged(second, "num_tokens")[0]


@pytest.mark.parametrize("loss_type", ["cispo", "dr_grpo", "grpo", "luspo", "sapo", "vespo"])
def test_regrouping_keeps_each_loss(build, loss_type):
    options = {"loss_type": loss_type, "vllm_importance_sampling_mode": "token_mask"}
    assert saved(build.beside_trl(max_steps=1, **options)) > 0.6


@pytest.mark.parametrize(
    "options",
    [{"loss_type": "bnpo"}, {"top_entropy_quantile": 0.5}, {"entropy_coef": 1.0}],
    ids=lambda options: next(iter(options)),
)
def test_rows_stay_where_the_loss_depends_on_their_micro_batch(build, options):
    build.beside_trl(max_steps=2, **options)


def test_a_model_with_recurrent_layers(build, tmp_path):
    trainer = build(given={"model": save_tiny(tmp_path / "hybrid", "qwen3_5_text")}, max_steps=2)
    trainer.train()
    assert saved(trainer) > 0.6
    assert max(logged(trainer, GAP)) < 1e-4


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_experts_and_their_auxiliary_loss(build, tmp_path, kind):
    model = {"model": save_tiny(tmp_path / "experts", "qwen3_moe")}
    assert saved(build.beside_trl(kind, model, router_aux_loss_coef=1.0, max_steps=2)) > 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_generation": 4},
        {"steps_per_generation": 3, "num_iterations": 2},
        {"mask_truncated_completions": True, "pad_to_multiple_of": 4, "beta": 0.1},
    ],
    ids=["two steps a batch", "a batch straddles steps", "masked and padded"],
)
def test_rows_stay_in_their_optimizer_step(build, options):
    build.beside_trl(max_steps=4, **options)


def test_an_epoch_that_ends_on_a_short_step(build):
    build.beside_trl(given={"train_dataset": dataset("GRPO", rows=3)}, steps_per_generation=3)


def test_a_subclass_may_change_and_add_to_the_rows(build):
    class Tagged(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            tags = batch["completion_ids"][:, 0]
            return batch | {"advantages": tags.float(), "tags": tags.tolist()}

    trainer = build(cls=Tagged, max_steps=1)
    trainer.train()
    for batch in trainer._buffered_inputs:
        assert len(batch["prompt_ids"].unique(dim=0)) == 1
        assert batch["completion_mask"][:, -1].any()
        assert batch["completion_ids"][:, 0].tolist() == batch["advantages"].tolist()
        assert batch["tags"] == batch["advantages"].tolist()


def test_a_subclass_may_mask_tokens_inside_a_completion(build):
    class Masked(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            batch["completion_mask"][:, 1:3] = 0
            return batch | {"lengths": batch["completion_mask"].sum(1)}

    trainer = build(cls=Masked, max_steps=1)
    trainer.train()
    for batch in trainer._buffered_inputs:
        assert batch["completion_mask"].sum(1).tolist() == batch["lengths"].tolist()


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: one.
        b: another.
    """
    return a + b


@pytest.fixture(scope="module")
def with_tools(tmp_path_factory):
    """A model that calls a tool at random, the whole call being one token of its vocabulary."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = trl.chat_template_utils.qwen2_5_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.add_tokens(
        '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    )
    path = tmp_path_factory.mktemp("tools")
    chats = [[{"role": "user", "content": text}] for text in ("One and two?", "Sum it.")]
    given = {
        "model": save_tiny(path, tokenizer=tokenizer, max_position_embeddings=2048),
        "train_dataset": Dataset.from_dict({"prompt": chats}),
        "tools": [add],
    }
    return given, {"allowed_token_ids": [len(tokenizer) - 2, len(tokenizer) - 1], "max_tokens": 2}


def test_tools(build, with_tools):
    given, drawing = with_tools
    trainer = build.beside_trl(
        given=given, generation_kwargs=drawing, max_completion_length=200, max_steps=2
    )
    assert min(logged(trainer, "tools/call_frequency")) > 0
    assert max(logged(trainer, "tools/failure_frequency")) == 0
    assert max(logged(trainer, GAP)) < 1e-4
    assert trainer.vllm_generation.llm.stats.hit_rate > 0.6  # a turn finds the one before it


def test_a_tools_result_that_overflows_the_engines_context_is_dropped(build, with_tools):
    given, drawing = with_tools
    options = {"generation_kwargs": drawing, "max_completion_length": 200, "max_steps": 1}
    prompts = list(given["train_dataset"]["prompt"])
    longest = max(map(len, build(given=given, **options)._tokenize_prompts(prompts)[0]))
    trainer = build(given=given, vllm_max_model_length=longest + 10, **options)
    turns = record(trainer)
    trainer.train()
    assert logged(trainer, "tools/call_frequency")[0] > 0
    assert len(turns) == 1


@pytest.mark.parametrize(
    ("kind", "given"), [("GRPO", {}), ("GRPO", LORA), ("RLOO", {}), ("DPO", {})], ids=str
)
def test_a_resumed_run_ends_as_an_unbroken_one(build, tmp_path, kind, given):
    whole = build(kind, given, max_steps=2, save_strategy="steps", save_steps=1)
    whole.train()
    resumed = build(kind, given, max_steps=2)
    start = weights(resumed)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_same_update(start, weights(resumed), weights(whole))


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation(build, kind):
    trainer = build(kind, {"eval_dataset": dataset(kind, rows=4)})
    trainer.evaluate()
    assert logged(trainer, "eval_sharing/tokens_saved")[0] > 0.4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mixed_precision(build, dtype):
    trainer = build(bf16=True, model_init_kwargs={"dtype": dtype}, max_steps=2)
    trainer.train()
    assert saved(trainer) > 0.6
    assert max(logged(trainer, GAP)) < 0.2
    assert torch.isfinite(weights(trainer)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_noise_on_the_embeddings_is_refused(build, kind):
    with pytest.raises(ValueError, match="cannot honour neftune_noise_alpha"):
        build(kind, neftune_noise_alpha=5.0)


@pytest.mark.parametrize("name", ["cp_size", "sp_size"])
def test_rows_that_are_split_over_ranks_are_refused(build, monkeypatch, name):
    split, set_up = ParallelismConfig(), transformers.Trainer.__init__
    setattr(split, name, 2)

    def as_on_two_gpus(trainer, *args, **kwargs):
        set_up(trainer, *args, **kwargs)
        monkeypatch.setattr(Accelerator, "parallelism_config", split)

    monkeypatch.setattr(transformers.Trainer, "__init__", as_on_two_gpus)
    with pytest.raises(ValueError, match=f"{name}=2 in parallelism_config"):
        build("DPO")


def test_without_trl_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(ValueError, match=r"needs trl: pip install .*\[trl\]"):
        importlib.reload(sys.modules["kvgrove.integrations.trl"])
