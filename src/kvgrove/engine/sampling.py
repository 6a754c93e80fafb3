"""Drawing tokens from logits, on the device, without waiting for it.

A draw takes the token whose logit is largest once Gumbel noise is added. The noise is a hash of the
sample's stream, the draw's number and the token. So there is no random state to lose in a
preemption, and rounding in the logits changes a draw only when two tokens all but tie.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.outputs import Logprob
from kvgrove.engine.params import SamplingParams
from kvgrove.runtime.backend import uses_triton
from kvgrove.runtime.uploads import upload_array

NOT_FINITE = -1  # the token of a row with NaN or an infinite largest logit

Scored = tuple[list[int], list[float], int]  # one row of `Scores`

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
    rows, _, streams, numbers = zip(*draws, strict=True)
    sources = upload_array(np.stack([np.array(rows), _keys(streams, numbers)], 1), logits.device)
    settings = _settings(logits, sources[:, 0], draws)
    if uses_triton(logits.device):
        from kvgrove.engine import kernels

        return kernels.draw(logits.contiguous(), sources, settings)
    return draw_torch(logits, sources, settings)


def draw_torch(logits: Tensor, sources: Tensor, settings: Tensor) -> Tensor:
    (rows, keys), (temperature, top_p, _) = sources.T, settings.T[..., None]
    x = logits[rows].float()
    scores = _tempered(x, settings)
    scores = scores.masked_fill(_filtered(x, scores, settings, bool((top_p < 1).any())), -math.inf)
    if temperature.any():
        scores += (temperature > 0) * _gumbel(keys[:, None], x.shape[1])
    tokens: Tensor = scores.argmax(1)
    return tokens.masked_fill(~x.amax(1).isfinite(), NOT_FINITE)


def drawn_from(logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> Tensor:
    """[draws, vocabulary]: the logits after the temperature and the filters."""
    rows = upload_array(np.array([draw.row for draw in draws]), logits.device)
    x, settings = logits[rows].float(), _settings(logits, rows, draws)
    scores = _tempered(x, settings)
    outside = _filtered(x, scores, settings, any(draw.params.top_p < 1 for draw in draws))
    # The kernel adds up a nucleus in another order, so it may have let in one more token.
    return scores.masked_fill_(outside.scatter_(1, tokens.clamp(min=0)[:, None], False), -math.inf)


def score_tokens(logits: Tensor, tokens: Tensor, k: int) -> Scores:
    """For one token in each row of the logits."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    listed = torch.cat([tokens.clamp(min=0)[:, None], logprobs.topk(k).indices], 1)
    values = logprobs.gather(1, listed)
    return Scores(listed, values, 1 + (logprobs > values[:, :1]).sum(1, dtype=torch.int32))


def list_logprobs(
    scored: Scored, count: int, spell: Callable[[int], str | None]
) -> dict[int, Logprob]:
    """The token itself, then up to `count` of the likeliest that could have been drawn."""
    tokens, values, rank = scored
    found: dict[int, Logprob] = {}
    for place, token in enumerate(tokens[: 1 + count]):
        if token not in found and not (place and values[place] == -math.inf):
            found[token] = Logprob(values[place], place or rank, spell(token))
    return found


def not_finite(index: int, is_constrained: bool = False) -> ValueError:
    other_cause = "its settings allow no token, or " if is_constrained else ""
    return ValueError(
        f"prompt {index}: {other_cause}the model's logits are not finite; "
        f"check its weights, or use a dtype with more range"
    )


def _settings(logits: Tensor, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
    """[draws, 3]: the temperature or 0, top-p, and the least logit that top-k and min-p allow."""
    device, vocab_size, params = logits.device, logits.shape[1], [draw.params for draw in draws]
    temperatures = np.array([each.temperature for each in params])
    sampled = temperatures >= _GREEDY_BELOW
    temperatures = np.minimum(temperatures, 1e30) * sampled
    top_p = np.where(sampled, [each.top_p for each in params], 1)
    listed = [temperatures, top_p, np.full(len(draws), -math.inf)]
    settings = upload_array(np.stack(listed, 1).astype(np.float32), device)
    top_k = np.array([each.top_k if 0 < each.top_k < vocab_size else 0 for each in params])
    if (top_k := top_k * sampled).any():
        largest = logits.topk(int(top_k.max())).values
        k = upload_array(top_k, device)
        settings[:, 2] = largest[rows, k - 1].masked_fill(k == 0, -math.inf)
    if (min_p := np.array([each.min_p for each in params]) * sampled).any():
        gaps = np.where(min_p > 0, temperatures * np.log(min_p.clip(min=1e-300)), -math.inf)
        least = logits.amax(1)[rows].float() + upload_array(gaps.astype(np.float32), device)
        settings[:, 2] = settings[:, 2].maximum(least)
    return settings


def _tempered(x: Tensor, settings: Tensor) -> Tensor:
    temperature = settings[:, :1]
    return (x - x.amax(1, keepdim=True)) / temperature.where(temperature > 0, 1)


def _filtered(x: Tensor, scores: Tensor, settings: Tensor, has_top_p: bool) -> Tensor:
    """Which tokens the filters leave out."""
    top_p, outside = settings[:, 1:2], x < settings[:, 2:]
    if has_top_p:
        order = x.argsort(descending=True, stable=True)
        mass = scores.masked_fill(outside, -math.inf).gather(1, order).exp().cumsum(1)
        late = (mass[:, :-1] >= top_p * mass[:, -1:]) & (top_p < 1)  # for each but the first
        outside |= torch.zeros_like(outside).scatter_(1, order[:, 1:], late)
    return outside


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
