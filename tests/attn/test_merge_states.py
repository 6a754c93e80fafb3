import math

import pytest
import torch
from torch.testing import assert_close

import kvgrove as kg
from tests.attn.scenes import decode_scene


def state(value, lse, device):
    return torch.full((1, 1, 64), value, device=device).half(), torch.full(
        (1, 1), lse, device=device
    )


@pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.float16, 128), (torch.bfloat16, 72), (torch.float32, 32)]
)
def test_two_halves_merge_into_the_whole(device, dtype, dim):
    rows = [[0, 1, 2, 3], [0, 1, 4], [5, 6, 7]]
    scene = decode_scene(rows, [60, 33, 32], device, heads=(10, 2), dim=dim, dtype=dtype)
    whole, whole_lse = scene.check()
    head, head_lse = scene.run(scene.plan(seq_lens=[32, 32, 32]))
    tail, tail_lse = scene.run(scene.plan(block_table=scene.table[:, 2:], seq_lens=[28, 1, 0]))
    strided = head.transpose(0, 1).contiguous().transpose(0, 1)
    out, lse = kg.merge_states(strided, head_lse.T.contiguous().T, tail, tail_lse)
    assert_close(out, whole, atol=2 * torch.finfo(dtype).eps, rtol=2 * torch.finfo(dtype).eps)
    assert_close(lse, whole_lse)


@pytest.mark.parametrize("mark", [-math.inf, math.inf])
def test_empty_states_are_neutral_whatever_they_hold(device, mark):
    out, lse = kg.merge_states(*state(0.0, -math.inf, device), *state(math.nan, mark, device))
    assert (out == 0).all()
    assert lse == -math.inf
    out, lse = kg.merge_states(out, lse, *state(3.0, 0.5, device))
    assert (out == 3).all()
    assert lse == 0.5


def test_the_logarithm_is_natural(device):
    out, lse = kg.merge_states(*state(0.0, math.log(3), device), *state(4.0, 0.0, device))
    assert (out == 1).all()
    assert lse.item() == pytest.approx(math.log(4))


def test_huge_logits_do_not_overflow(device):
    out, lse = kg.merge_states(*state(2.0, 3e4, device), *state(4.0, 3e4, device))
    assert (out == 3).all()
    assert lse.item() == pytest.approx(3e4 + math.log(2), abs=4e-3)


def test_a_nan_is_not_hidden(device):
    out, lse = kg.merge_states(*state(1.0, math.nan, device), *state(4.0, 0.0, device))
    assert out.isnan().all()
    assert lse.isnan()


def test_no_rows(device):
    out, lse = (tensor[:0] for tensor in state(1.0, 0.0, device))
    assert kg.merge_states(out, lse, out, lse)[0].shape == (0, 1, 64)


def test_states_that_do_not_match_are_refused():
    out, lse = state(1.0, 0.0, "cpu")
    with pytest.raises(ValueError, match=r"out_b must have shape \[1, 1, 64\], got \[1, 1, 32\]"):
        kg.merge_states(out, lse, out[..., :32], lse)
    with pytest.raises(
        TypeError, match=r"lse_a must have dtype torch\.float32, got torch\.float16"
    ):
        kg.merge_states(out, lse.half(), out, lse)
