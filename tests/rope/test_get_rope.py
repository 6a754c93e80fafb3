import math

import pytest
import torch

import kvgrove as kg
from tests.rope.reference import cos_sin, frequencies, spectrum

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 8, "long_factor": [4] * 8}
LONGROPE["original_max_position_embeddings"] = 256


def test_every_spelling_builds_the_same_module():
    older = {"type": "linear", "factor": 2}
    newer = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500, "partial_rotary_factor": 0.5}
    named = {"head_size": 32, "max_position": 99, "is_neox_style": False, "dtype": torch.half}
    for rope in (
        kg.get_rope(32, 16, 99, 500, False, older, torch.half),
        kg.get_rope(32, 32, 99, 500, False, older, None, 0.5),
        kg.get_rope(32, 16, max_position=99, base=500, is_neox_style=False, rope_scaling=older),
        kg.get_rope(**named, rotary_dim=16, base=500, rope_scaling=older),
        kg.get_rope(32, 32, 99, 500, False, older | {"factor": (2,)}, None, 0.5, None),
        kg.get_rope(32, 16, 99, 500, False, older, dual_chunk_attention_config=None),
        kg.get_rope(32, 99, False, newer, torch.half),
        kg.get_rope(32, 99, False, newer, torch.half, 1),
        kg.get_rope(32, 99, is_neox_style=False, rope_parameters=newer),
        kg.get_rope(**named, rope_parameters=newer),
        kg.get_rope(**named, rotary_dim=16, rope_parameters=newer),
        kg.get_rope(**named, rotary_dim=32, rope_parameters=newer),
    ):
        assert (rope.head_size, rope.rotary_dim, rope.is_neox_style) == (32, 16, False)
        torch.testing.assert_close(spectrum(rope)[0], frequencies(16, 500) / 2)
    assert older == {"type": "linear", "factor": 2}


@pytest.mark.parametrize("parameters", [YARN, LONGROPE, {"type": "dynamic", "factor": 2}])
def test_the_default_device_plays_no_part_in_building(parameters):
    with torch.device("meta"):
        rope = kg.get_rope(16, 1024, True, parameters, max_model_len=2000)
    usual = kg.get_rope(16, 1024, True, parameters, max_model_len=2000)
    assert torch.equal(spectrum(rope)[0], spectrum(usual, 1999)[0])


@pytest.mark.parametrize("parameters", [LONGROPE, {"type": "dynamic", "factor": 2}])
def test_scaling_by_length_is_the_same_on_every_backend(device, parameters):
    for longest, max_model_len in ((255, None), (600, 601)):
        rope = kg.get_rope(16, 256, True, parameters, max_model_len=max_model_len)
        positions, q = torch.tensor([3, longest]), torch.ones(2, 16)
        got = rope(positions.to(device), q.to(device, copy=True))[0]
        torch.testing.assert_close(
            got.cpu(), rope.forward_native(positions, q)[0], rtol=0, atol=2e-4
        )


BY_LENGTH = [
    LONGROPE | {"original_max_position_embeddings": 64},
    {"type": "dynamic", "factor": 2},
    {"type": "dynamic", "factor": 2, "mrope_section": [4, 2, 2]},
]


@pytest.mark.parametrize("parameters", BY_LENGTH)
@pytest.mark.parametrize(("max_model_len", "neighbour"), [(None, 63), (256, 200), (64, 200)])
def test_a_rotation_does_not_depend_on_its_neighbours(parameters, max_model_len, neighbour):
    rope = kg.get_rope(16, 64, True, parameters, max_model_len=max_model_len)
    alone, beside = (torch.cat(cos_sin(rope, torch.tensor(p)), 1) for p in ([50], [50, neighbour]))
    torch.testing.assert_close(alone[0], beside[0], rtol=0, atol=1e-6)
    is_short = torch.allclose(spectrum(rope)[0], frequencies(16))
    assert is_short == (max_model_len != 256)


@pytest.mark.parametrize("parameters", BY_LENGTH)
def test_a_position_past_the_switch_needs_max_model_len(device, parameters):
    rope = kg.get_rope(16, 64, True, parameters)
    rows, cache = torch.ones(3, 2, 1, 16, device=device), torch.zeros(2, 1, 2, 1, 16, device=device)
    near, far = torch.tensor([[50, 0], [50, 64]], device=device)
    for call in (
        lambda: rope(far, rows[0]),
        lambda: rope(near, rows[0], offsets=far - near),
        lambda: rope.forward_native(far, rows[0]),
        lambda: kg.rope_and_cache(rope, far, *rows, *cache, [0, 1]),
    ):
        with pytest.raises(ValueError, match=r"below 64.*max_model_len; got 64"):
            call()
    assert (rows == 1).all()
    assert not cache.any()


@pytest.mark.gpu
def test_a_graph_captures_a_module_that_has_a_switch():
    rope, positions = kg.get_rope(16, 64, True, BY_LENGTH[0]), torch.arange(3, device="cuda")
    got, expected = torch.ones(2, 3, 16, device="cuda")
    rope(positions, expected)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rope(positions, got)
    graph.replay()
    assert torch.equal(got, expected)


@pytest.mark.parametrize("max_position", [256, 1024, 100_000])
def test_yarn_with_mrope_keeps_its_scaling_at_any_position(device, max_position):
    rope = kg.get_rope(16, 16, max_position, 1e4, True, YARN | {"mrope_section": [4, 2, 2]})
    expected = torch.tensor([1, 0.25694, 0.0625, 0.013835, 0.0025])
    cos, sin = cos_sin(rope, torch.tensor([[1, 1100]] * 3, device=device))
    torch.testing.assert_close(torch.atan2(sin, cos)[0, :5], expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(sin[1, :5], 1.1386 * (1100 * expected).sin(), rtol=0, atol=0.01)
    assert torch.hypot(cos, sin).flatten().tolist() == pytest.approx([1.1386] * 16, abs=1e-4)


@pytest.mark.parametrize(
    ("keys", "above", "below"),
    [({}, 1, 0), ({"mscale": 0.7}, 0.7, 0), ({"mscale": 1, "mscale_all_dim": 0.7}, 1, 0.7)],
)
def test_deepseek_yarn(keys, above, below):
    got = spectrum(kg.get_rope(16, 99, False, YARN | keys | {"rope_type": "deepseek_yarn"}))
    torch.testing.assert_close(got[0], spectrum(kg.get_rope(16, 99, True, YARN))[0])
    assert got[1] == pytest.approx((10 + above * math.log(4)) / (10 + below * math.log(4)))


@pytest.mark.parametrize(
    ("keys", "max_model_len", "longest", "stretch"),
    [
        ({"factor": 3}, None, 99, 1),
        ({"factor": 3}, 200, 199, 4),
        ({"factor": 3}, 300, 1, 7),
        ({"factor": 3, "max_trained_positions": 50}, None, 999, 4),
        ({"factor": 3, "alpha": 1000}, None, 999, 1000),
    ],
)
def test_dynamic(keys, max_model_len, longest, stretch):
    rope = kg.get_rope(16, 100, True, {"type": "dynamic", **keys}, max_model_len=max_model_len)
    expected = frequencies(16, 10_000 * stretch ** (16 / 14))
    torch.testing.assert_close(spectrum(rope, longest)[0], expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("max_model_len", "longest", "is_long"),
    [(None, 255, False), (257, 256, True), (257, 1, True), (256, 999, False)],
)
def test_longrope_switches_past_the_original_length(max_model_len, longest, is_long):
    parameters = LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}
    got = spectrum(kg.get_rope(16, 1024, True, parameters, max_model_len=max_model_len), longest)
    torch.testing.assert_close(got[0], frequencies(16) / (4 if is_long else 1))
    assert got[1] == pytest.approx(1.3 if is_long else 1.1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_position": None}, TypeError, "max_position must be an integer"),
        ({"rotary_dim": 7}, ValueError, "rotary_dim must be a positive even number, got 7"),
        ({"rotary_dim": 18}, ValueError, "rotary_dim must be between 2 and 16"),
        ({"base": 0}, ValueError, "base must be positive"),
        ({"is_neox_style": "no"}, TypeError, "is_neox_style must be True or False"),
        ({"dtype": torch.int8}, TypeError, "dtype must be float16"),
        ({"partial_rotary_factor": 2}, ValueError, "partial_rotary_factor must be at most 1"),
        ({"rotary_dim": 4, "rope_parameters": {"rope_dim": 8}}, ValueError, "must agree"),
        (
            {"base": 5, "rope_parameters": {"rope_theta": 6}},
            ValueError,
            "rope_theta is given twice",
        ),
        ({"rope_scaling": "yarn"}, TypeError, "rope_scaling must be a dict"),
        ({"rope_scaling": {"type": "linear", "factor": [2, 4]}}, TypeError, "must be a number"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, ValueError, "is not supported"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        kg.get_rope(**{"head_size": 16, "max_position": 99} | arguments)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rope_type": "spiral"}, "rope_type must be one of 'default'"),
        ({"factor": 4}, "factor=4 needs a rope_type that scales"),
        ({"rope_type": "linear"}, "needs 'factor'"),
        (YARN | {"type": "linear"}, "must agree, got linear and yarn"),
        (YARN | {"attn_factor": 0.9}, "attn_factor must be 1"),
        (YARN | {"beta_medium": 8}, "cannot honour beta_medium=8"),
        (LONGROPE | {"long_factor": [1]}, "long_factor must be a list of 8 numbers"),
        ({"mrope_section": [4, 4, 4]}, "mrope_section must sum to rotary_dim / 2, which is 8"),
        ({"mrope_section": [4, 4]}, "mrope_section must list time, height and width"),
        ({"mrope_interleaved": True}, "needs mrope_section"),
    ],
)
def test_bad_parameters(parameters, message):
    with pytest.raises(ValueError, match=message):
        kg.get_rope(16, 99, True, parameters)


@pytest.mark.parametrize(
    ("parameters", "keywords", "rows"),
    [
        (None, {}, 300),
        ({"type": "linear", "factor": 2}, {}, 600),
        (YARN, {}, 1024),
        (LONGROPE, {}, 256),
        (LONGROPE, {"max_model_len": 280}, 300),
        ({"type": "dynamic", "factor": 2}, {"max_model_len": 600}, 600),
        ({"mrope_section": [4, 2, 2]}, {}, 1200),
        ({"mrope_section": [4, 2, 2]}, {"mrope_positions_factor": 1}, 300),
    ],
)
def test_the_table_holds_what_the_module_rotates_by(parameters, keywords, rows):
    rope = kg.get_rope(16, 300, True, parameters, **keywords)
    torch.testing.assert_close(rope.cos_sin_cache, torch.cat(cos_sin(rope, torch.arange(rows)), 1))
    assert rope.cos_sin_cache is rope.cos_sin_cache
    assert rope.state_dict() == {}


def test_the_table_follows_the_module_and_costs_nothing_until_it_is_read(device):
    with torch.device("meta"):
        rope = kg.get_rope(16, 99, dtype=torch.bfloat16)
    assert [(each.numel(), each.dtype) for each in rope.buffers()] == [(0, torch.bfloat16)]
    table = rope.to(device, torch.half).cos_sin_cache
    assert (table.shape, table.dtype, table.device) == ((99, 16), torch.half, device)
    assert rope.cpu().cos_sin_cache.is_cpu
