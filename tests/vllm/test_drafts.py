import pytest
import torch

from kvgrove.bench.reference import exact_attention
from kvgrove.integrations.vllm.backend import KvgroveImpl
from tests.vllm import stand_ins
from tests.vllm.engines import (
    assert_as_in_transformers,
    drafts_made_and_accepted,
    engine,
    generate,
    notes,
    self_drafting,
)
from tests.vllm.models import prompt_tree, save_dflash, save_model

DRAFT = {"num_speculative_tokens": 3, "attention_backend": "KVGROVE"}


def test_a_draft_model_in_the_fused_loop(tmp_path):
    model = save_model("plain", tmp_path)
    with self_drafting(model) as llm:
        results = generate(llm, prompt_tree()[:2], 9)
        made, accepted = drafts_made_and_accepted(llm)
        assert any(plan.get("replanned") for plan in notes(llm))
        results += generate(llm, [[*range(3, 126)]], 5)  # to the end of the context
    assert made == accepted > 0
    assert_as_in_transformers(model, results)


def test_a_drafter_with_chunked_attention(tmp_path):
    """Its rows are copies that vLLM cuts anew for each step, so it cannot use the fused loop."""
    model = save_model("chunks", tmp_path)
    with self_drafting(model) as llm:
        results = generate(llm, prompt_tree()[:2], 13)
        made, accepted = drafts_made_and_accepted(llm)
    assert made == accepted > 0
    assert_as_in_transformers(model, results)


def test_a_non_causal_drafter(tmp_path, monkeypatch):
    """Wrong drafts would not show in the output, so each call is checked on its own."""
    stand_ins.for_dflash(monkeypatch)
    forward, checked = KvgroveImpl.forward, set()

    def checking(impl, layer, query, key, value, cache, step, output, **others):
        forward(impl, layer, query, key, value, cache, step, output, **others)
        if "model.layers.2" in layer.layer_name:
            (table, lengths, starts), caches = step.rows, cache.transpose(1, 2).chunk(2, 3)
            mask = {"query_lens": starts.diff(), "window": 24, "causal": False}
            exact, _ = exact_attention(query, *caches, table, lengths, impl.scale, **mask)
            torch.testing.assert_close(output, exact.float())
            checked.add(int(starts.diff().max()))

    monkeypatch.setattr(KvgroveImpl, "forward", checking)
    model = save_model("plain", tmp_path / "model")
    draft = {"method": "dflash", "model": save_dflash(tmp_path / "draft", window=24), **DRAFT}
    with engine(model, speculative_config=draft) as llm:
        results = generate(llm, prompt_tree()[:2], 4)
    assert checked == {4}
    assert_as_in_transformers(model, results)


def test_a_non_causal_window_shorter_than_the_drafts_does_not_start(tmp_path):
    model = save_model("plain", tmp_path / "model")
    draft = {"method": "dflash", "model": save_dflash(tmp_path / "draft", window=3), **DRAFT}
    message = 'window of 3; use another "attention_backend" in --speculative-config'
    with pytest.raises(ValueError, match=message), engine(model, speculative_config=draft):
        pass
