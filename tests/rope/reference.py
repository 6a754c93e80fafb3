"""The rotation by its definition, as complex multiplication in float64."""

import torch

TOLERANCE = {
    torch.float32: {"rtol": 1e-5, "atol": 2e-5},
    torch.float16: {"rtol": 2**-11, "atol": 1e-4},  # one rounding
    torch.bfloat16: {"rtol": 2**-8, "atol": 1e-4},
}


def frequencies(width, base=10_000.0):
    return 1 / base ** (torch.arange(0, width, 2).float() / width)


def rotated(heads, angles, neox=True, amplitude=1.0):
    """`heads` is [tokens, heads, dim] and `angles` is [tokens, pairs]."""
    x, pairs = heads.cpu().double(), angles.shape[1]
    pair = torch.arange(pairs)
    first, second = (pair, pair + pairs) if neox else (2 * pair, 2 * pair + 1)
    turn = amplitude * torch.exp(1j * angles.cpu().double())[:, None]
    turned = torch.complex(x[..., first], x[..., second]) * turn
    x[..., first], x[..., second] = turned.real, turned.imag
    return x


def assert_close(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected, **TOLERANCE[got.dtype])


def cos_sin(rope, positions):
    """What `rope` does to the pair (1, 0), each [tokens, pairs]."""
    pairs = rope.rotary_dim // 2
    first = slice(0, pairs) if rope.is_neox_style else slice(0, 2 * pairs, 2)
    second = slice(pairs, 2 * pairs) if rope.is_neox_style else slice(1, 2 * pairs, 2)
    probe = torch.zeros(positions.shape[-1], rope.head_size, device=positions.device)
    probe[:, first] = 1
    rope(positions, probe)
    return probe[:, first].cpu(), probe[:, second].cpu()


def spectrum(rope, longest=1):
    """The frequencies and the amplitude, in a call whose largest position is `longest`."""
    cos, sin = cos_sin(rope, torch.tensor([0, 1, longest]))
    return torch.atan2(sin[1], cos[1]), cos[0, 0].item()
