"""Being installed changes nothing, and what cannot be done is refused by name."""

import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from kvgrove.integrations.vllm import register, support
from kvgrove.integrations.vllm.backend import KvgroveBackend
from tests.vllm.engines import engine, generate, notes
from tests.vllm.models import save_model
from tests.vllm.worker import select_as_on_a_gpu

load_general_plugins()
CUSTOM, KVGROVE, MLA = (AttentionBackendEnum[name] for name in ("CUSTOM", "KVGROVE", "KVGROVE_MLA"))
LLAMA = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
DEEPSEEK = LLAMA._replace(head_size=576, use_mla=True)


def test_a_new_process_unpickles_the_name_and_the_entry_point_only_adds_names():
    script = f"""
import pickle, sys
print(pickle.loads({pickle.dumps(MLA)}).name)
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends
load_general_plugins()
print(*sorted(backend.name for backend in backends if backend.is_overridden()))
print(*sorted(name for name in sys.modules if name.startswith("kvgrove")))
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert {
        "KVGROVE_MLA",
        "CUSTOM KVGROVE KVGROVE_MLA",
        "kvgrove kvgrove.integrations kvgrove.integrations.vllm",
    } <= set(lines)


@pytest.mark.parametrize(
    ("large", "block_size", "shared"), [(True, None, 96), (True, 64, 64), (False, None, 0)]
)
def test_a_large_models_samples_share_blocks_of_32_unless_another_size_is_asked_for(
    large, block_size, shared, tmp_path, monkeypatch
):
    """On a CPU, vLLM's own blocks have 128 tokens, which this prompt does not fill."""
    if large:
        monkeypatch.setattr(support, "_LARGE_HIDDEN_SIZE", 1)
    with engine(save_model("plain", tmp_path), block_size=block_size) as llm:
        generate(llm, [list(range(10, 110))], 2, n=2, temperature=1)
        assert max(note["tokens_saved"] for note in notes(llm)) == shared


@pytest.mark.parametrize("backend", [KVGROVE, MLA])
@pytest.mark.parametrize(
    ("width", "stages", "sizes"), [(1536, 1, [16, 64]), (4096, 1, [16, 32]), (4096, 2, [16, 64])]
)
def test_a_default_block_size_is_only_ever_lowered(backend, width, stages, sizes, monkeypatch):
    config = SimpleNamespace(
        model_config=SimpleNamespace(get_hidden_size=lambda: width),
        parallel_config=SimpleNamespace(pipeline_parallel_size=stages),
    )
    monkeypatch.setattr(support, "get_current_vllm_config_or_none", lambda: config)
    preferred = backend.get_class().get_preferred_block_size
    assert [preferred(default) for default in (16, 64)] == sizes


def test_another_custom_backend_keeps_its_place():
    register_backend(CUSTOM, "theirs.Backend")
    try:
        register()
        assert CUSTOM.get_path() == "theirs.Backend"
    finally:
        CUSTOM.clear_override()
        register()


@pytest.mark.parametrize("version", ["0.99.0", "0.1.dev7+g1234"])
def test_a_version_that_is_not_tested_runs_with_a_line_in_the_log(version, monkeypatch):
    lines = []
    monkeypatch.setattr(
        support.logger, "warning_once", lambda text, *args: lines.append(text % args)
    )
    assert KVGROVE.get_class() is KvgroveBackend
    assert not lines
    monkeypatch.setattr("vllm.__version__", version)
    assert KVGROVE.get_class() is KvgroveBackend
    assert lines == [f"kvgrove is tested with vLLM 0.35 to 0.36, and this is {version}."]


def test_a_version_that_lacks_something_names_it(monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    monkeypatch.delattr("vllm.v1.attention.backend.AttentionCGSupport")
    monkeypatch.delitem(sys.modules, "kvgrove.integrations.vllm.backend")
    with pytest.raises(ImportError, match=r"cannot run in 0\.99\.0: .*'AttentionCGSupport'"):
        KVGROVE.get_class()


@pytest.mark.parametrize(
    "settings",
    [
        {"head_size": 512, "block_size": 528},
        {"kv_cache_dtype": "bfloat16", "use_batch_invariant": True},
        {"kv_cache_dtype": "fp8_e5m2", "use_per_head_quant_scales": True},
        {"has_sink": True, "has_sliding_window": True, "use_kv_connector": True},
        {"use_mm_prefix": True, "use_non_causal": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", [KVGROVE, CUSTOM], ids=["KVGROVE", "CUSTOM"])
def test_accepted(name, settings):
    assert select_as_on_a_gpu(name, LLAMA._replace(**settings)).endswith("KvgroveBackend")


@pytest.mark.parametrize(
    ("name", "settings", "what", "way_round"),
    [
        (KVGROVE, {"head_size": 576}, "head_size", "--attention-backend auto"),
        (KVGROVE, {"block_size": 8}, "block_size", "--block-size"),
        (KVGROVE, {"kv_cache_dtype": "nvfp4"}, "kv_cache_dtype", "--kv-cache-dtype"),
        (KVGROVE, {"kv_cache_dtype": "float16"}, "for a torch.bfloat16 model", "--kv-cache-dtype"),
        (KVGROVE, {"attn_type": "encoder_decoder"}, "encoder_decoder", "backend_per_kind"),
        (KVGROVE, {"use_dcp": True}, "DCP", "--decode-context-parallel-size 1"),
        (KVGROVE, {"use_pcp": True}, "PCP", "--prefill-context-parallel-size 1"),
        (KVGROVE, DEEPSEEK._asdict(), "^MLA", "--attention-backend KVGROVE_MLA$"),
        (MLA, LLAMA._asdict(), "^non-MLA", "--attention-backend KVGROVE$"),
        (MLA, {"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype", "--kv-cache-dtype"),
        (MLA, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype", "--kv-cache-dtype"),
        (MLA, {"use_sparse": True}, "sparse", "--attention-backend auto"),
        (MLA, {"has_sliding_window": True}, "sliding window", "--attention-backend auto"),
        (MLA, {"use_dcp": True}, "DCP", "--decode-context-parallel-size 1"),
        (MLA, {"use_pcp": True}, "PCP", "--prefill-context-parallel-size 1"),
    ],
)
def test_refused_with_the_way_round(name, settings, what, way_round):
    with pytest.raises(ValueError, match=f"{what} not supported; use .*{way_round}"):
        select_as_on_a_gpu(name, (DEEPSEEK if name is MLA else LLAMA)._replace(**settings))


def test_an_alibi_model_does_not_start(tmp_path):
    model = save_model("alibi", tmp_path)
    with pytest.raises(ValueError, match="kvgrove does not support ALiBi"), engine(model):
        pass


@pytest.mark.parametrize(
    ("head_dim", "cache", "message"),
    [
        (32, "int8_per_token_head", "cache dtype int8_per_token_head; use --kv-cache-dtype"),
        (640, "auto", "head_size not supported; use --attention-backend"),
    ],
)
def test_a_model_that_skips_vllms_validation(head_dim, cache, message, tmp_path, monkeypatch):
    """MiMo-V2 names the class itself."""
    selector = "vllm.model_executor.layers.attention.attention.get_attn_backend"
    monkeypatch.setattr(selector, lambda *args, **kwargs: KvgroveBackend)
    model = save_model("plain", tmp_path, head_dim=head_dim)
    with pytest.raises(ValueError, match=message), engine(model, kv_cache_dtype=cache):
        pass
