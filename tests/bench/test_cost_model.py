import pytest
import torch

from kvgrove.attn.plan.spec import HeadShape
from kvgrove.attn.planning.cost import RATES
from kvgrove.bench import cost_model
from kvgrove.bench.workload import Workload
from kvgrove.runtime.gpu import H100
from kvgrove.workloads.batches import tree_batch

GPU = H100._replace(hopper=True)


def test_the_fit_finds_the_rates_that_made_the_times(monkeypatch):
    monkeypatch.setattr(cost_model, "device_times", lambda _, calls: dict.fromkeys(calls, 0.0))
    workload = Workload(HeadShape(16, 4, 32, 16), torch.bfloat16, torch.device("cpu"))
    usual = RATES["hopper 64"]
    true = usual._replace(start_us=3.0, iteration_us=0.9, merge_us=2.0)
    timings = [
        each._replace(measured_us=each.predicted_us(true, GPU))
        for tree in ("1_64", "1_3000", "1,40_512,16", "3,9_900,300", "50_20")
        for each in cost_model.time_candidates(tree_batch(tree, 16), workload, GPU, 0)
    ]
    assert cost_model.error(timings, usual, GPU) > 0.3
    fitted = cost_model.fit(timings, usual, GPU)
    assert cost_model.error(timings, fitted, GPU) < 0.02
    assert fitted.iteration_us == pytest.approx(0.9, rel=0.1)
    assert cost_model.regret(timings, true, GPU) == 1


def test_it_needs_a_gpu(kvgrove_command):
    assert "is a GPU's" in kvgrove_command("bench", "cost-model", "--device", "cpu").err


@pytest.mark.gpu
def test_the_command_prints_rows_for_the_table(kvgrove_command):
    done = kvgrove_command("bench", "cost-model", "--batches", 1)
    assert done.code == 0, done.err
    assert '": Rates(' in done.out
