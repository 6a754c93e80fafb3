"""The draw of `sampling.py` in one launch, with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgrove.runtime.launch import Launcher
from kvgrove.runtime.scalars import padded

_BLOCK = 4096
_REGISTERS = 64  # two programs then fit an SM, and 256 draws run in one wave on an H100
_INF = tl.constexpr(float("inf"))


@triton.jit
def draw_rows(
    logits: tl.tensor,  # [rows, VOCAB]
    sources: tl.tensor,  # [draws, 2]: the row, and the key of the noise
    settings: tl.tensor,  # [draws, 3]: the temperature or 0, top-p, the least logit allowed
    tokens: tl.tensor,  # [draws], written
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    row = logits + tl.load(sources + 2 * draw) * VOCAB
    key = tl.load(sources + 2 * draw + 1)
    temperature = tl.load(settings + 3 * draw)
    top_p = tl.load(settings + 3 * draw + 1)
    least = tl.load(settings + 3 * draw + 2)
    scale = 1 / tl.where(temperature > 0, temperature, 1.0)

    peaks = tl.full([BLOCK], -_INF, tl.float32)
    firsts = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        ids, x = _read(row, start, VOCAB, BLOCK)
        firsts = tl.where(x > peaks, ids, firsts)
        peaks = tl.maximum(peaks, tl.where(x == x, x, _INF))
    peak = tl.max(peaks)
    first = tl.min(tl.where(peaks == peak, firsts, VOCAB))  # in rank: every nucleus holds it

    # A winner outside the nucleus rules out all that rank behind it. The first winner inside it
    # has beaten the whole nucleus, so it is the token that a sort would have led to.
    token = tl.full([], -1, tl.int32)
    logit = tl.full([], -_INF, tl.float32)
    searching = tl.abs(peak) < _INF
    while searching:
        best = tl.full([BLOCK], -_INF, tl.float32)
        winners = tl.zeros([BLOCK], tl.int32)
        for start in range(0, VOCAB, BLOCK):
            ids, x = _read(row, start, VOCAB, BLOCK)
            score = (x - peak) * scale + tl.where(temperature > 0, _gumbel(key, ids), 0.0)
            better = (x >= least) & _ahead(x, ids, logit, token) & (score > best)
            best, winners = tl.where(better, score, best), tl.where(better, ids, winners)
        token = tl.min(tl.where(best == tl.max(best), winners, VOCAB))
        logit = tl.load(row + token).to(tl.float32)
        searching = (top_p < 1) & (token != first)
        if searching:
            total, ahead = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
            for start in range(0, VOCAB, BLOCK):
                ids, x = _read(row, start, VOCAB, BLOCK)
                mass = tl.where(x >= least, tl.exp((x - peak) * scale), 0.0)
                total += mass
                ahead += tl.where(_ahead(x, ids, logit, token), mass, 0.0)
            searching = tl.sum(ahead) >= top_p * tl.sum(total)
    tl.store(tokens + draw, token)


@triton.jit
def _read(
    row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    ids = start + tl.arange(0, BLOCK)
    return ids, tl.where(ids < VOCAB, tl.load(row + ids, ids < VOCAB).to(tl.float32), -_INF)


@triton.jit
def _ahead(x: tl.tensor, ids: tl.tensor, logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Which of `ids` rank ahead of `token`: the likelier, and of equals the lower."""
    return (x > logit) | ((x == logit) & (ids < token))


@triton.jit
def _gumbel(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32)) ^ (key >> 32).to(tl.uint32))
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Winners come from the smallest values, of which 1 - uniform would keep too few digits.
    return -tl.log(tl.where(uniform < 2.0**-8, uniform * (1 + uniform / 2), -tl.log(1 - uniform)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


_launch = Launcher(draw_rows)


def draw(logits: Tensor, sources: Tensor, settings: Tensor) -> Tensor:
    tokens = torch.empty(len(sources), dtype=torch.int64, device=logits.device)
    vocab_size = logits.shape[1]
    tensors, layout = (
        (logits, sources, settings, tokens),
        (vocab_size, min(padded(vocab_size), _BLOCK)),
    )
    grid = (len(tokens), 1, 1)
    _launch(logits.device, grid, tensors, (), layout, num_warps=16, maxnreg=_REGISTERS)
    return tokens
