import json

import pytest
from vllm import LLM, ModelRegistry
from vllm.distributed import cleanup_dist_env_and_memory

from kvgrove.bench import score
from kvgrove.cli import main
from tests.vllm.engines import ON_A_CPU


def test_vllm_scores_rightly_and_from_its_cache(monkeypatch, tmp_path):
    """The benchmark would refuse to time wrong scores."""
    name = "LlamaForCausalLM"
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    monkeypatch.setitem(score.TOYS, "long", score.Workload(0, 1, 33, 2, 3))
    cached, generate = [], LLM.generate

    def noting(*args, **kwargs):
        results = generate(*args, **kwargs)
        cached.append([result.num_cached_tokens for result in results])
        return results

    monkeypatch.setattr(LLM, "generate", noting)
    options = json.dumps(ON_A_CPU | {"attention_backend": "CUSTOM"})
    command = "bench score --workload long --peer vllm --layers 1 --repeats 1 --device cpu"
    with pytest.raises(SystemExit) as stop:
        main([*command.split(), "--vllm-args", options, "--json", str(tmp_path / "figures.json")])
    cleanup_dist_env_and_memory()
    assert stop.value.code == 0
    assert cached == [[0, 32], [0, 32]]
    figures = json.loads((tmp_path / "figures.json").read_text())["results"]["long"]
    assert (
        figures["speedup_over_vllm"] == figures["vllm"]["seconds"] / figures["kvgrove"]["seconds"]
    )
