import pytest

from kvgrove.integrations.vllm.mla import KvgroveMLABuilder
from tests.vllm import stand_ins
from tests.vllm.engines import (
    assert_as_in_transformers,
    drafts_made_and_accepted,
    engine,
    generate,
    notes,
)
from tests.vllm.models import Fp8Cache, prompt_tree, save_model

MLA = {"attention_backend": "KVGROVE_MLA"}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    stand_ins.for_mla(monkeypatch)


def test_decodes_beside_vllms_own_prefills(tmp_path, monkeypatch):
    monkeypatch.setattr(KvgroveMLABuilder, "reorder_batch_threshold", 8)  # the prompts are short
    model = save_model("mla", tmp_path)
    with engine(model, **MLA) as llm:
        results = generate(llm, prompt_tree(), 4)
        plans = notes(llm)
    assert any(plan["query_start_loc"][-1] < len(plan["slot_mapping"]) for plan in plans)
    assert max(plan["tokens_saved"] for plan in plans) == 3 * 32 + 16
    assert_as_in_transformers(model, results)


def test_an_fp8_cache(tmp_path):
    model = save_model("mla", tmp_path)
    with engine(model, kv_cache_dtype="fp8", **MLA) as llm:
        results = generate(llm, prompt_tree()[:3], 3)
    assert_as_in_transformers(model, results, cache=Fp8Cache)


def test_speculative_decoding(tmp_path):
    """The model drafts for itself, so every draft is right if the drafter's attention is."""
    model = save_model("glm-mla", tmp_path)
    draft = {"method": "draft_model", "model": model, "num_speculative_tokens": 3, **MLA}
    with engine(model, speculative_config=draft, **MLA) as llm:
        results = generate(llm, prompt_tree()[:2], 9)
        made, accepted = drafts_made_and_accepted(llm)
        assert any(plan.get("replanned") for plan in notes(llm))
    assert made == accepted > 0
    assert_as_in_transformers(model, results)
