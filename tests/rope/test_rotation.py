import copy
import pickle

import pytest
import torch

import kvgrove as kg
from tests.cache.layouts import assert_same_bits, random
from tests.rope.reference import assert_close, cos_sin, frequencies, rotated


@pytest.mark.parametrize(
    ("size", "width", "neox", "heads", "dtype"),
    [
        (128, 128, True, (28, 4), torch.bfloat16),
        (128, 128, False, (7, 1), torch.float16),
        (80, 20, True, (3, 3), torch.float16),
        (96, 44, False, (5, 2), torch.float32),
        (3, 2, False, (1, 2), torch.float32),
    ],
)
def test_rotation_of_a_fused_qkv(device, size, width, neox, heads, dtype):
    rope = kg.get_rope(size, width, 64, 10_000, neox)
    positions = torch.tensor([0, 1, 63, 64, 5000, 131_071, 4_000_000, -3], device=device)
    angles = positions.cpu()[:, None] * frequencies(width)
    qkv = random(8, sum(heads) + 2, size, dtype=dtype, device=device)
    (q, k, v), before = qkv.split([*heads, 2], 1), qkv.clone()
    expected = rotated(q, angles, neox), rotated(k, angles, neox)

    copies = rope.forward_native(positions, q, k.flatten(1))
    assert torch.equal(qkv, before)
    assert_close(copies[0], expected[0])
    assert_close(copies[1], expected[1].flatten(1))

    flat = q.flatten(1)
    returned = rope.forward_cuda(positions, flat, k)
    assert returned[0] is flat
    assert returned[1] is k
    assert_close(q, expected[0])
    assert_close(k, expected[1])
    assert_same_bits([v, qkv[..., width:]], [before[:, -2:], before[..., width:]])


def test_no_key_int32_positions_and_offsets(device):
    rope, q = kg.get_rope(16, 99), random(3, 2, 16, dtype=torch.float32, device=device)
    positions, offsets = torch.tensor([[1, 2, 3], [10, 0, 20]], device=device).int()
    expected = rotated(q, torch.tensor([[11], [2], [23]]) * frequencies(16))
    for forward in (rope.forward_native, rope):
        got, key = forward(positions, q, offsets=offsets)
        assert key is None
        assert_close(got, expected)


@pytest.mark.parametrize("head_major", [False, True])
def test_batched_positions(device, head_major):
    rope, positions = kg.get_rope(16, 99), torch.arange(6, device=device).view(2, 3)
    q, k = random(2, 2, 4, 3, 16, device=device).transpose(2, 3)
    q, k = (q, k) if head_major else (q.contiguous(), k.contiguous())
    expected = [
        rotated(x.flatten(0, 1), torch.arange(6)[:, None] * frequencies(16)) for x in (q, k)
    ]
    for forward in (rope.forward_native, rope):
        for got, wanted in zip(forward(positions, q, k), expected, strict=True):
            assert_close(got, wanted.view(2, 3, 4, 16))


def test_no_tokens(device):
    scaling = {"rope_type": "dynamic", "factor": 2}
    rope, q = kg.get_rope(16, 99, True, scaling), torch.ones(0, 32, device=device)
    for forward in (rope.forward_native, rope):
        assert forward(torch.arange(0, device=device), q)[0].shape == (0, 32)


def test_each_mrope_axis_is_read_from_a_slice_of_a_wider_buffer(device):
    rope = kg.get_rope(6, 6, 16, 1, rope_scaling={"type": "mrope", "mrope_section": [1, 1, 1]})
    buffer = torch.tensor([[1], [2], [3]], device=device) * torch.arange(1, 17, device=device)
    q = torch.tensor([[1.0, 1, 1, 0, 0, 0]], device=device)
    expected = [0.5403, -0.4161, -0.9900, 0.8415, 0.9093, 0.1411]
    assert rope(buffer[:, :1], q.clone())[0][0].tolist() == pytest.approx(expected, abs=1e-4)
    assert_same_bits(cos_sin(rope, buffer[1, :1]), cos_sin(rope, buffer[1, :1].expand(3, 1)))
    with pytest.raises(ValueError, match=r"a row for each of the positions, got \[4, 6\]"):
        rope(buffer[:, :1], q.repeat(4, 1))


@pytest.mark.parametrize(
    ("size", "sections", "interleaved", "neox", "axes"),
    [
        (128, [16, 24, 24], False, True, [0] * 16 + [1] * 24 + [2] * 24),
        (128, [8, 12, 12], False, False, [0] * 8 + [1] * 12 + [2] * 12),
        (256, [11, 11, 10], True, True, [i % 3 for i in range(32)]),
        (128, [24, 20, 20], True, False, [0, 1, 2] * 20 + [0] * 4),
    ],
)
def test_mrope(device, size, sections, interleaved, neox, axes):
    parameters = {"mrope_section": sections, "mrope_interleaved": interleaved}
    rope = kg.get_rope(size, 128, neox, parameters | {"rope_dim": 2 * len(axes)})
    positions = torch.tensor([[127, 5, 9], [70_000, 0, 300]], device=device).T
    angles = positions.cpu()[axes].T * frequencies(2 * len(axes))
    q, k = random(2, 2, 7, size, dtype=torch.bfloat16, device=device)
    expected = rotated(q, angles, neox), rotated(k, angles, neox)
    for forward in (rope.forward_native, rope):
        for got, wanted in zip(forward(positions, q, k), expected, strict=True):
            assert_close(got, wanted)


def test_casting_copying_or_pickling_the_module_changes_nothing():
    scaling, positions = {"rope_type": "dynamic", "factor": 2}, torch.tensor([50_000])
    rope = kg.get_rope(64, 99, True, scaling, torch.bfloat16, max_model_len=50_001)
    expected = cos_sin(kg.get_rope(64, 99, True, scaling, max_model_len=50_001), positions)
    for other in (copy.deepcopy(rope).half(), pickle.loads(pickle.dumps(rope))):
        assert_same_bits(cos_sin(other, positions), expected)
    assert rope.state_dict() == {}


Q = torch.ones(2, 16)


@pytest.mark.parametrize(
    ("positions", "key", "error", "message"),
    [
        ([1, 2], Q, TypeError, "positions must be a torch.Tensor, got list"),
        (torch.ones(2), Q, TypeError, "positions must have dtype torch.int64 or torch.int32"),
        (torch.ones(3, 2).long(), Q, ValueError, r"query must have shape \[3, 2, heads \* 8\]"),
        (torch.ones(2).long(), Q[:, :12], ValueError, r"key must have shape \[2, heads \* 8\]"),
        (torch.ones(2).long(), Q[:, None], ValueError, r"or \[2, heads, 8\]"),
        (torch.ones(2).long(), Q.double(), TypeError, "key must have dtype torch.float16 or"),
        (torch.ones(2).long(), Q.to("meta"), ValueError, "key must be on device cpu"),
        (torch.ones(2).long(), Q[:1].expand(2, 16), ValueError, "must not overlap"),
        (torch.ones(2).long(), "query", ValueError, "must not be the same memory as query"),
    ],
)
def test_bad_arguments_write_nothing(positions, key, error, message):
    query = Q.clone()
    with pytest.raises(error, match=message):
        kg.get_rope(8, 99)(positions, query, query if isinstance(key, str) else key)
    assert torch.equal(query, Q)
