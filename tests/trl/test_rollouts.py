"""What the engine draws for a trainer, and the options that it honours or refuses."""

import math
import re

import pytest
import trl

from kvgrove.engine.core import Engine
from tests.tiny import byte_tokenizer, own_logits, random_tokens, tiny
from tests.trl.runs import ENDS, GAP, assert_same_update, logged, save_tiny, weights

PROMPTS = [random_tokens(20, seed=0)] * 4 + [random_tokens(30, seed=1)] * 4


def draw(trainer, prompts=PROMPTS, step=0):
    with trainer.vllm_generation.awake(step, is_training=True):
        return trainer.vllm_generation.generate(prompts, None, 4)


def completions(trainer, **kwargs):
    return draw(trainer, **kwargs).completion_ids


@pytest.mark.parametrize(
    "options",
    [
        {"top_p": 0.5, "repetition_penalty": 1.5},
        {"temperature": 0.6},
        {"temperature": 0.6, "top_k": 3},
        {"temperature": 0.6, "top_p": 0.5},
        {"temperature": 0.6, "min_p": 0.3},
        {"temperature": 0.6, "repetition_penalty": 1.5},
        {"temperature": 0.6, "generation_kwargs": {"temperature": 1.5}},
    ],
    ids=str,
)
def test_logprobs_are_of_the_trainers_distribution(build, options):
    trainer = build(**options)
    rows = [PROMPTS[row] for row in (0, 4, 1, 5, 2)]
    for prompt, tokens, logprobs in zip(*draw(trainer, rows)[:3], strict=True):
        logits = own_logits(trainer.model, prompt + tokens)[len(prompt) - 1 : -1]
        expected = (logits / trainer.temperature).log_softmax(1)[range(len(tokens)), tokens]
        assert [each for (each,) in logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_filters_leave_the_loss_as_it_is_in_trl(build):
    build.beside_trl(temperature=0.7, top_p=0.8, max_steps=2)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_logprobs_that_no_loss_reads_get_no_pass_of_their_own(build, kind):
    off = {"vllm_importance_sampling_correction": False} if kind == "GRPO" else {}
    trainer = build(kind, temperature=0.7, top_p=0.8, max_steps=1, **off)
    trainer.vllm_generation.llm.score = None
    trainer.train()
    assert math.isfinite(logged(trainer, "loss")[0])
    assert not logged(trainer, GAP)


def test_trls_correction_weighs_the_loss(build):
    options = {"vllm_importance_sampling_mode": "token_truncate", "max_steps": 1}
    exact = build(**options)
    start = weights(exact)
    exact.train()
    skewed = build(**options)
    generate = skewed.vllm_generation.generate

    def half_as_likely(**kwargs):
        drawn = generate(**kwargs)
        lower = [[[each - math.log(2)] for (each,) in row] for row in drawn.logprobs]
        return drawn._replace(logprobs=lower)

    skewed.vllm_generation.generate = half_as_likely
    skewed.train()
    assert logged(skewed, GAP) == pytest.approx([math.log(2)], abs=1e-4)
    assert_same_update(start, weights(skewed), start + 2 * (weights(exact) - start))


def test_equal_prompts_are_computed_once_and_drawn_apart(build):
    trainer = build(generation_kwargs={"ignore_eos": True})
    assert len(set(map(tuple, completions(trainer)))) == 8
    assert trainer.vllm_generation.llm.stats.prompt_tokens == 50


def test_the_seed_and_the_step_fix_the_samples(build):
    one, same = build(), build()
    first = completions(one)
    assert completions(one) != first
    assert completions(one, step=1) == completions(same, step=1) != first
    assert completions(same) == first != completions(build(seed=1))


def test_the_engine_sleeps_through_the_update_and_is_not_built_anew(build, monkeypatch):
    trainer, asleep, builds = build(), [], []
    engine, step, rebuild = trainer.vllm_generation.llm._engine, trainer.compute_loss, Engine._build
    assert engine.is_asleep

    def watched(*args, **kwargs):
        asleep.append(engine.is_asleep)
        return step(*args, **kwargs)

    def counted(engine):
        builds.append(trainer.state.global_step)
        rebuild(engine)

    trainer.compute_loss = watched
    monkeypatch.setattr(Engine, "_build", counted)
    trainer.train()
    assert asleep == [True] * 10
    assert trainer.model.model.layers[0].gradient_checkpointing
    assert set(builds) <= {0}  # the trainer wraps the model as it starts
    assert not engine._snapshot.skipped  # which would cost a GPU its graphs


def test_the_engine_sleeps_after_an_error(build):
    trainer = build(vllm_max_model_length=16)
    with pytest.raises(ValueError, match="no room in a context of 16"):
        trainer.train()
    assert trainer.vllm_generation.llm._engine.is_asleep


def test_a_completion_keeps_its_end_token(build):
    drawn = completions(build())
    assert any(len(tokens) < 8 for tokens in drawn)
    for tokens in drawn:
        assert not set(tokens[:-1]) & set(ENDS)
        assert tokens[-1] in ENDS or len(tokens) == 8


@pytest.mark.parametrize(
    ("given", "holds"),
    [
        ({"max_new_tokens": 3, "min_new_tokens": 3}, lambda tokens: len(tokens) == 3),
        ({"suppress_tokens": list(range(10, 320))}, lambda tokens: max(tokens) < 10),
        ({"eos_token_id": 7, "allowed_token_ids": [319]}, lambda tokens: tokens == [319] * 8),
        ({"stop_token_ids": [7], "allowed_token_ids": [7, 319]}, lambda tokens: len(tokens) == 1),
        ({"do_sample": True, "pad_token_id": 0, "logit_bias": {5: 99}}, lambda t: set(t) == {5}),
    ],
    ids=lambda each: ", ".join(each) if isinstance(each, dict) else "",
)
def test_generation_kwargs(build, given, holds):
    assert all(map(holds, completions(build(generation_kwargs=given))))


def test_a_regex(build):
    trainer = build(
        given={"model": tiny("llama"), "processing_class": byte_tokenizer()},
        vllm_structured_outputs_regex="[ab]{3}",
    )
    texts = trainer.processing_class.batch_decode([each[:-1] for each in completions(trainer)])
    assert all(re.fullmatch("[ab]{3}", text) for text in texts)


def test_a_share_of_memory_holds_only_if_it_was_chosen(build):
    trainers = [build(), build(vllm_gpu_memory_utilization=0.2)]
    configs = [each.vllm_generation.llm._engine.config for each in trainers]
    assert [each.gpu_memory_utilization for each in configs] == [0.9, 0.2]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "static"}, "cache_implementation='static'"),
        ({"vllm_mode": "server"}, "vllm_mode='server'.*use_vllm=True"),
        ({"vllm_server_base_url": "http://127.0.0.1:1"}, "vllm_server_base_url"),
        ({"vllm_tensor_parallel_size": 2}, "vllm_tensor_parallel_size=2"),
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams=2 in generation_kwargs"),
        ({"generation_kwargs": {"do_sample": False}}, "do_sample=False in generation_kwargs"),
        ({"generation_kwargs": {"n": 2}}, "n=2 in generation_kwargs"),
        ({"generation_kwargs": {"min_tokens": 1, "min_new_tokens": 2}}, "min_new_tokens or min_"),
        ({"top_p": 0.0}, "top_p must be above 0"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_option_is_refused_by_name(build, kind, options, message):
    with pytest.raises(ValueError, match=message):
        build(kind, **options)


def test_a_head_in_float32_unless_it_is_tied(build, tmp_path):
    options = {"cast_lm_head_to_fp32": True, "model_init_kwargs": {"dtype": "bfloat16"}}
    assert len(completions(build(**options))) == 8
    with pytest.raises(ValueError, match="cannot honour cast_lm_head_to_fp32"):
        build(given={"model": save_tiny(tmp_path / "tied", tie_word_embeddings=True)}, **options)


def test_vespo_needs_a_correction_by_token(build):
    with pytest.raises(ValueError, match=r"vespo.*vllm_importance_sampling_mode"):
        build(loss_type="vespo")


def test_a_model_that_the_engine_cannot_run_is_refused_at_once(build):
    with pytest.raises(ValueError, match=r"set use_vllm=True: .*float64"):
        build(given={"model": tiny("llama").double(), "processing_class": byte_tokenizer()})


def test_a_rollout_function_keeps_its_place(build):
    def rollout(prompts, trainer):
        drawn = [[row, row + 1] for row in range(len(prompts))]
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": drawn, "logprobs": None}

    trainer = build.beside_trl(given={"rollout_func": rollout}, max_steps=1)
    assert logged(trainer, "sharing/tokens_saved")[0] > 0.6


def test_vllm_keeps_its_place_if_it_was_asked_for(build, monkeypatch):
    class Vllm:
        return_sampling_mask = False

        def __init__(self, **_):
            self.syncs = 0

        def sync_weights(self):
            self.syncs += 1

        def generate(self, prompts, **_):
            drawn = [[row] for row in range(len(prompts))]
            return prompts, drawn, [[[-6.0]]] * len(prompts), None, None

    monkeypatch.setattr(trl.trainer.grpo_trainer, "VLLMGeneration", Vllm)
    trainer = build(use_vllm=True, max_steps=2)
    trainer.train()
    assert trainer.vllm_generation.syncs == 2
    assert min(logged(trainer, "sharing/tokens_saved")) > 0.6
