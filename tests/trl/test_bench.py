import math
import os

import pytest

from kvgrove.bench import grpo
from kvgrove.bench.generate import Workload
from kvgrove.integrations.trl.rollouts import Rollouts
from tests.tiny import tiny

WORKLOAD = Workload(prompts=2, prompt_tokens=40, samples=4, new_tokens=5)


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_is_timed_in_a_process_of_its_own(place):
    before = dict(os.environ)
    timing = grpo.time_step("kvgrove", tiny("llama").to(place), WORKLOAD, repeats=1, seed=0)
    assert 0 < timing.rollout_seconds < timing.seconds
    assert timing.tokens_saved == pytest.approx(1 - (40 + 4 * 5) / (4 * 45), abs=0.01)
    assert dict(os.environ) == before


def train(name, model, folder, **config):
    model.save_pretrained(folder)
    return grpo._train(name, str(folder), WORKLOAD, 1, 0, {"use_cpu": True} | config)


def test_trls_own_step_shares_nothing(llama, tmp_path):
    timing = train(grpo.usual_peer(llama.device), llama, tmp_path)
    assert 0 < timing.rollout_seconds < timing.seconds
    assert timing.tokens_saved is None


def test_no_wrong_or_short_rollouts_are_timed(llama, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="ended a sample at 2 tokens"):
        train("kvgrove", llama, tmp_path, max_completion_length=2)
    generate = Rollouts.generate

    def wrong(self, **kwargs):
        return generate(self, **kwargs)._replace(logprobs=[[[math.log(0.5)]] * 5] * 8)

    monkeypatch.setattr(Rollouts, "generate", wrong)
    with pytest.raises(ValueError, match="kvgrove is wrong, so it was not timed"):
        train("kvgrove", llama, tmp_path)
