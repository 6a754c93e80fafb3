"""Drawing tokens from logits, on the device, without waiting for it.

A draw takes the token whose logit is largest once Gumbel noise is added. The noise is a hash of the
sample's stream, the draw's number and the token. So there is no random state to lose in a
preemption, and rounding in the logits changes a draw only when two tokens all but tie.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.params import SamplingParams
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.uploads import upload_array

NOT_FINITE = -1  # the token of a row with NaN or an infinite largest logit

_GREEDY_BELOW = 1e-5
_WORD = 2**32 - 1


class Draw(NamedTuple):
    row: int  # of the logits
    params: SamplingParams
    stream: int  # 64 random bits that stand for the sample
    number: int  # of tokens that it has drawn before


class Scores(NamedTuple):
    """Log-probabilities: [draws, 1 + k] for the chosen token and the k likeliest, and its rank."""

    tokens: Tensor
    logprobs: Tensor
    ranks: Tensor


def draw_tokens(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """int64 [draws]."""
    device, vocab_size = logits.device, logits.shape[1]
    rows, params, streams, numbers = zip(*draws, strict=True)
    sources = upload_array(np.stack([np.array(rows), _keys(streams, numbers)], 1), device)
    temperatures = np.array([each.temperature for each in params])
    sampled = temperatures >= _GREEDY_BELOW
    listed = [  # the temperature, or 0; top-p; the least logit that top-k allows
        np.minimum(temperatures, 1e30) * sampled,
        np.where(sampled, [each.top_p for each in params], 1),
        np.full(len(draws), -math.inf),
    ]
    settings = upload_array(np.stack(listed, 1).astype(np.float32), device)
    top_k = np.array([each.top_k if 0 < each.top_k < vocab_size else 0 for each in params])
    if (top_k := top_k * sampled).any():
        largest = logits.topk(int(top_k.max())).values
        k = upload_array(top_k, device)
        settings[:, 2] = largest[sources[:, 0], k - 1].masked_fill(k == 0, -math.inf)
    if uses_triton(device):
        from kvgrove.engine import kernels

        return kernels.draw(logits.contiguous(), sources, settings)
    return draw_torch(logits, sources, settings)


def score_tokens(logits: Tensor, rows: Sequence[int], tokens: Tensor, k: int) -> Scores:
    logprobs = logits[upload_array(np.array(rows), logits.device)].log_softmax(
        1, dtype=torch.float32
    )
    listed = torch.cat([tokens.clamp(min=0)[:, None], logprobs.topk(k).indices], 1)
    values = logprobs.gather(1, listed)
    return Scores(listed, values, 1 + (logprobs > values[:, :1]).sum(1, dtype=torch.int32))


def draw_torch(logits: Tensor, sources: Tensor, settings: Tensor) -> Tensor:
    (rows, keys), (temperature, top_p, least) = sources.T, settings.T[..., None]
    x = logits[rows].float()
    peak = x.amax(1, keepdim=True)
    scores = ((x - peak) / temperature.where(temperature > 0, 1)).masked_fill(x < least, -math.inf)
    if (top_p < 1).any():
        order = x.argsort(descending=True, stable=True)
        mass = scores.gather(1, order).exp().cumsum(1)
        outside = (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)  # for each but the first
        cut = torch.zeros_like(x, dtype=torch.bool).scatter_(1, order[:, 1:], outside)
        scores = scores.masked_fill(cut, -math.inf)
    if temperature.any():
        scores += (temperature > 0) * _gumbel(keys[:, None], x.shape[1])
    tokens: Tensor = scores.argmax(1)
    return tokens.masked_fill(~peak[:, 0].isfinite(), NOT_FINITE)


def _keys(streams: Sequence[int], numbers: Sequence[int]) -> Ids:
    """Output `number` of SplitMix64, started at `stream`."""
    z = np.array(streams, np.uint64) + np.array(numbers, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ (z >> np.uint64(31))).view(np.int64)


def _gumbel(keys: Tensor, vocab_size: int) -> Tensor:
    bits = torch.arange(vocab_size, device=keys.device) ^ (keys & _WORD)
    _mix_(_mix_(bits).bitwise_xor_((keys >> 32) & _WORD))
    uniform = bits.bitwise_right_shift_(1).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix_(x: Tensor) -> Tensor:
    """Hash 32-bit words in place."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x.bitwise_xor_(x >> shift).mul_(factor).bitwise_and_(_WORD)
    return x.bitwise_xor_(x >> 15)
