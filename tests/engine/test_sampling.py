import pytest
import torch

import kvgrove as kg
from kvgrove.engine.sampling import NOT_FINITE, Draw, draw_tokens
from tests.offline import compile_launches

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.3},
    {"top_p": 0.3},
    {"top_k": 7},
    {"top_k": 50, "top_p": 0.5, "temperature": 2.0},
    {"top_p": 1e-60},
]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.25, 0.2]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.0625, 0.04]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(settings, weights):
    params, count = kg.SamplingParams(**settings), 20_000
    draws = [Draw(0, params, index % 100, index // 100) for index in range(count)]
    seen = draw_tokens(PROBABILITIES.log()[None], draws).bincount(minlength=5) / count
    expected = torch.tensor(weights) / sum(weights)
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / count).sqrt()).all()


@pytest.mark.parametrize(
    ("weights", "settings", "nucleus"),
    [
        ([1] * 8, {"top_p": 0.3}, {0, 1, 2}),
        ([1] * 8, {"top_p": 0.25}, {0, 1}),
        ([1, 2, 2, 2], {"top_p": 1e-60}, {1}),
        ([1, 1, 4, 1, 1], {"top_p": 0.7}, {2, 0, 1}),
        ([1, 2, 2, 2, 2], {"top_k": 2, "top_p": 0.6}, {1, 2, 3}),
    ],
    ids=str,
)
def test_top_p_cuts_by_rank_and_then_by_id(weights, settings, nucleus, device):
    draws = [Draw(0, kg.SamplingParams(**settings), stream, 0) for stream in range(16)]
    logits = torch.tensor([weights], device=device).log()
    assert set(draw_tokens(logits, draws).tolist()) == nucleus


def test_a_large_flat_vocabulary_is_covered_evenly():
    draws = [Draw(0, kg.SamplingParams(), 7, number) for number in range(2048)]
    tokens = draw_tokens(torch.zeros(1, 2048), draws)
    assert len(tokens.unique()) == pytest.approx(2048 * (1 - 1 / torch.e), abs=50)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_draw_is_the_same_on_each_backend_and_in_any_batch(dtype, device, monkeypatch):
    vocab_size = 128_256 if device.type == "cuda" else 5001
    logits = (2 * torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0))).to(dtype)
    logits[2] = logits[2].round().clamp(max=2)  # many ties, at the peak too
    logits[:, ::3] = -torch.inf
    draws = [
        Draw(row, kg.SamplingParams(**settings), 2**63 + index, row)
        for index, settings in enumerate(SETTINGS)
        for row in range(3)
    ]
    together = draw_tokens(logits.to(device), draws).tolist()
    monkeypatch.setenv("KVGROVE_BACKEND", "torch")
    assert together == [draw_tokens(logits, [draw]).item() for draw in draws]


def test_rows_that_are_not_finite_are_marked(device):
    inf, nan = torch.inf, torch.nan
    logits = torch.tensor([[0, nan, 1], [0, inf, 1], [-inf] * 3, [-inf, 0, -inf]], device=device)
    draws = [Draw(row, kg.SamplingParams(top_p=0.5), 0, 0) for row in range(4)]
    assert draw_tokens(logits, draws).tolist() == [NOT_FINITE] * 3 + [1]


def test_a_field_that_does_not_exist_cannot_be_set():
    params = kg.SamplingParams()
    params.max_tokens = 2
    with pytest.raises(AttributeError, match=r"no max_new_tokens; .* max_tokens"):
        params.max_new_tokens = 2
    assert params == kg.SamplingParams(max_tokens=2)


def draw_from_llama(capability):
    draw_tokens(torch.zeros(1, 128_256).bfloat16(), [Draw(0, kg.SamplingParams(), 0, 0)])


def test_the_kernel_compiles_without_spills():
    (binary,) = compile_launches(draw_from_llama, 90)
    assert binary.stack == 0
    assert binary.registers <= 64


@pytest.mark.parametrize(
    "bad",
    [
        *[{"n": 0}, {"n": 1.5}, {"temperature": -1}, {"temperature": float("nan")}],
        *[{"top_p": 0}, {"top_p": 1.1}, {"top_k": -2}, {"seed": "7"}, {"max_tokens": 0}],
        *[
            {"stop": ""},
            {"stop": [3]},
            {"stop_token_ids": 3},
            {"logprobs": -1},
            {"ignore_eos": "no"},
        ],
    ],
    ids=str,
)
def test_a_bad_value_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
        kg.SamplingParams(**bad)
