from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvgrove.bench.reference import exact_attention
from kvgrove.integrations.vllm.mla import KvgroveMLABuilder
from tests.vllm import stand_ins
from tests.vllm.engines import (
    assert_as_in_transformers,
    drafts_made_and_accepted,
    engine,
    generate,
    notes,
    self_drafting,
)
from tests.vllm.models import Fp8Cache, prompt_tree, save_model

INVARIANT = SimpleNamespace(VLLM_BATCH_INVARIANT=True)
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


def test_an_fp8_cache_in_batch_invariant_mode(tmp_path, monkeypatch):
    """That mode gives kvgrove every row. vLLM's part of it would take minutes on a CPU."""
    monkeypatch.setattr(KvgroveMLABuilder, "reorder_batch_threshold", 8)
    monkeypatch.setattr("kvgrove.integrations.vllm.mla.envs", INVARIANT)
    model = save_model("mla", tmp_path)
    with engine(model, kv_cache_dtype="fp8", **MLA) as llm:
        results = generate(llm, prompt_tree()[:3], 3)
        assert all(plan["query_start_loc"][-1] == len(plan["slot_mapping"]) for plan in notes(llm))
    assert_as_in_transformers(model, results, cache=Fp8Cache)


def test_speculative_decoding(tmp_path):
    model = save_model("glm-mla", tmp_path)
    with self_drafting(model, "KVGROVE_MLA") as llm:
        results = generate(llm, prompt_tree()[:2], 9)
        made, accepted = drafts_made_and_accepted(llm)
        assert any(plan.get("replanned") for plan in notes(llm))
    assert made == accepted > 0
    assert_as_in_transformers(model, results)


def test_a_non_causal_block_of_drafts(tmp_path):
    """As a DSpark drafter would ask for it, of the engine's own layer and builder."""
    with engine(save_model("mla", tmp_path), **MLA) as llm:
        (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
        group = runner.attn_groups[0][0]
        layer = runner.compilation_config.static_forward_context[group.layer_names[0]]
    builder = group.get_metadata_builder()
    builder.non_causal_multi_token_decode = True
    table, lengths, starts = map(torch.IntTensor, ([[1, 2], [1, 3]], [20, 27], [0, 4, 8]))
    sizes = {"num_reqs": 2, "num_actual_tokens": 8, "max_query_len": 4, "max_seq_len": 27}
    batch = CommonAttentionMetadata(
        starts,
        starts,
        lengths,
        **sizes,
        block_table_tensor=table,
        slot_mapping=torch.arange(8),
        causal=False,
    )
    q, cache = torch.randn(8, 4, 576), torch.randn(4, 16, 1, 576)
    out, _ = layer.impl.forward_mqa(q, cache[:, :, 0], builder.build(0, batch), layer)
    mask = {"query_lens": 4, "causal": False}
    exact, _ = exact_attention(q, cache, cache[..., :512], table, lengths, layer.scale, **mask)
    torch.testing.assert_close(out, exact.float(), atol=1e-4, rtol=0)
