"""The rewired model must give the logits of the model itself, up to that model's own rounding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.arrays import Ids
from kvgrove.engine.context import Attend
from kvgrove.engine.layout import Sizes
from kvgrove.engine.memory import KVCache
from kvgrove.engine.model import TOKENS, PagedModel
from kvgrove.engine.planning import Planning
from kvgrove.models.attention import is_latent, packed_clone
from kvgrove.models.clone import clone
from kvgrove.models.loading import unwrap
from kvgrove.models.rounding import ATTEMPTS, NOISE_FACTOR, nudge_embeddings, own_attention
from kvgrove.runtime.uploads import upload_array

# The tokens that each of three rows has in each step. The middle row's positions are far ones, and
# in the second step the rows come at the end of a long packed row.
_STEPS = ((7, 4, 6), (5, 8, 6), *[(1, 1, 1)] * 4)
_ROWS, _LENGTH, _FAR_ROW, _LATE_STEP = 3, 16, 1, 1
_PHASES = ("at the start of a step", "late in a long step", "when decoding")
_CPU_BUDGET = 2e10  # tokens x weights: how long a step the CPU is made to wait for
_MOST_LOGITS, _COMPARED_LOGITS = 2**28, 256  # of a long row, and of each of its tokens
_ALONE = 3  # tokens that are each given a step to themselves


def check_logits(model: PagedModel, block_size: int, max_tokens: int, seed: int = 0) -> None:
    """Raise if any row is off in any phase, by the median of its tokens, in every attempt."""
    least = torch.full((_ROWS, len(_PHASES)), torch.inf)
    for attempt in range(ATTEMPTS):
        random = np.random.default_rng([seed, attempt])
        tokens = random.integers(model.vocab_size // 8, model.vocab_size // 2, (_ROWS, _LENGTH))
        far = _far_positions(model)
        got = _paged_logits(model, tokens, far, block_size, _filler_tokens(model, max_tokens))
        expected, nudged = _own_logits(model, tokens, far)
        noise = _distance(nudged, expected).quantile(0.5, dim=1, keepdim=True)
        errors = _distance(got, expected)
        if not errors.isfinite().all():
            raise ValueError(f"its logits are not finite in {model.dtype}")
        least = least.minimum(_by_phase(errors) / noise.clamp(min=1e-30))
        if least.max() <= NOISE_FACTOR:
            return
    row, phase = divmod(int(least.argmax()), len(_PHASES))
    place = "at far positions" if row == _FAR_ROW else _PHASES[phase]
    raise ValueError(
        f"among other rows its logits are off by {least.max():.3g} times its rounding, {place}"
    )


def check_order(model: PagedModel, max_tokens: int, seed: int) -> None:
    """Raise if a token's place in a step counts, which shows once no token attends to another.

    This finds what a hook does at one index, after a special token, or in steps of one token.
    """
    size = model.vocab_size
    quarter = max(min(_filler_tokens(model, max_tokens), _MOST_LOGITS // size), _LENGTH) // 4
    ends = np.arange(-quarter, quarter) % size  # where the special tokens are
    isolation, least = _Isolation(model), torch.tensor(torch.inf)
    run = isolation.logits
    for attempt in range(ATTEMPTS):
        random = np.random.default_rng([seed, attempt])
        usual = random.integers(size // 8, size // 2, len(ends))
        tokens = upload_array(np.concatenate([usual, ends]), model.device)
        expected = run(tokens)
        with nudge_embeddings(unwrap(isolation.probe), own_mixers=False):
            (noise,) = _distance(run(tokens), expected)
        noise = noise.maximum(noise.nanmedian()).clamp(min=1e-30)
        (backwards,) = _distance(run(tokens.flip(0)).flip(1), expected) / noise
        singles = torch.cat([run(each) for each in tokens[:_ALONE, None]], 1)
        alone = (_distance(singles, expected[:, :_ALONE]) / noise[:_ALONE]).median(1).values
        least = least.minimum(torch.cat([backwards, alone]).nan_to_num())
        if least.max() <= NOISE_FACTOR:
            return
    place = "in a step of its own" if least[-1] > NOISE_FACTOR else "at another index of a step"
    raise ValueError(f"a token's logits are off by {least.max():.3g} times its rounding, {place}")


class _Isolation:
    """A context in which each token is the second of its own row, after a common first.

    With no first token to attend to, a trained model's rounding would drown any fault.
    """

    def __init__(self, model: PagedModel) -> None:
        self.probe, self._axes = packed_clone(model.source), (3, 1) if model.has_mrope else (1,)
        self._first: list[tuple[Tensor, Tensor]] = []  # its K and V in each layer
        self.logits(torch.tensor([model.vocab_size // 8], device=model.device), position=0)

    def logits(self, tokens: Tensor, position: int = 1) -> Tensor:
        """[1, tokens, a sample of the vocabulary]."""
        self._layer = 0
        logits: Tensor = self.probe(
            input_ids=tokens[None],
            position_ids=tokens.new_full((*self._axes, len(tokens)), position),
            use_cache=False,
            return_dict=True,
            kvgrove_context=self,
        ).logits
        return logits[..., :: -(-logits.shape[2] // _COMPARED_LOGITS)].clone()

    def attend(
        self, module: Any, q: tuple[Tensor, ...], k: Tensor, v: Tensor, scale: Any, **_: Any
    ) -> Tensor:
        query = torch.cat(q, 2)
        k, v = (torch.cat([k, v], 2), k) if is_latent(module) else (k, v)
        k, v = (each.repeat_interleave(query.shape[1] // k.shape[1], 1) for each in (k, v))
        if self._layer == len(self._first):
            self._first.append((k, v))
        (first_k, first_v), self._layer = self._first[self._layer], self._layer + 1
        lead = (query.float() * (k - first_k)).sum(2, keepdim=True) * (scale or k.shape[2] ** -0.5)
        return first_v.lerp(v, lead.sigmoid().to(v.dtype))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return (x * weight[:, -1]).to(x.dtype)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return (v * beta[..., None]).to(v.dtype)


def _far_positions(model: PagedModel) -> Ids:
    """[1 or 3, length]: from 0 to the end of the context, and most of them near that."""
    end = max(model.max_len, _LENGTH)
    positions = (end - np.geomspace(end, 1, _LENGTH)).round().astype(np.int64)
    return positions // np.array([[1], [2], [3]]) if model.has_mrope else positions[None]


def _filler_tokens(model: PagedModel, max_tokens: int) -> int:
    if model.device.type == "cuda":
        return max_tokens
    return min(max_tokens, int(_CPU_BUDGET / sum(w.numel() for w in model.source.parameters())))


def _distance(logits: Tensor, expected: Tensor) -> Tensor:
    """[rows, length]. A shift of all logits changes nothing, nor does how far a banned one is."""
    ours, theirs = (each.float().log_softmax(2).clamp(min=-1e3) for each in (logits, expected))
    return (ours - theirs).std(2).cpu()


def _by_phase(errors: Tensor) -> Tensor:
    """[rows, length] -> [rows, phases]."""
    parts = (
        row.split([first, late, _LENGTH - first - late])
        for row, first, late in zip(errors, *_STEPS[:2], strict=True)
    )
    return torch.tensor([[part.quantile(0.5) for part in row] for row in parts])


def _paged_logits(model: PagedModel, tokens: Ids, far: Ids, block_size: int, filler: int) -> Tensor:
    """[rows, length, vocabulary]."""
    num_blocks = model.layout.num_tables * _ROWS * -(-_LENGTH // block_size)
    sizes = Sizes(block_size, num_blocks, num_states=2 * _ROWS if model.layout.states else 0)
    blocks = model.layout.prefix_cache(sizes)
    cache = KVCache(model.layout, model.dtype, model.device, sizes)
    planning = Planning(model.layers, model.device, block_size, _ROWS, _LENGTH)
    sequences, pieces = [blocks.admit(row) for row in tokens], []
    if blocks.states:  # a state that is saved moves on to another slot, and the others stay
        blocks.states.keep_at(sequences[0], np.cumsum([row[0] for row in _STEPS]).tolist())
    for step, counts in enumerate(_STEPS):
        batch = blocks.batch(sequences, counts)
        inputs, attends, lengths = model.pack(batch), planning.fresh(batch), batch.query_lens
        is_far, positions = np.repeat(np.arange(_ROWS), counts) == _FAR_ROW, model.position_rows
        inputs[positions, is_far] = far[:, batch.positions[is_far]]
        if skipped := filler * (step == _LATE_STEP):
            inputs, lengths = _with_filler(model, inputs, skipped), np.insert(lengths, 0, skipped)
            inputs[TOKENS, :skipped] = np.resize(tokens, skipped)
            attends = {layer: partial(_after, skipped, each) for layer, each in attends.items()}
        kept = upload_array(skipped + np.arange(sum(counts)), model.device)
        logits = model(upload_array(inputs, model.device), cache, attends, kept, (), lengths)
        if len(logits) != sum(counts):
            raise ValueError("it does not take logits_to_keep")
        pieces.append(logits.split(counts))
        blocks.commit(batch)
    return torch.stack([torch.cat(row) for row in zip(*pieces, strict=True)])


def _with_filler(model: PagedModel, inputs: Ids, count: int) -> Ids:
    """The inputs, after one row of `count` tokens that leaves nothing behind."""
    padded = model.pad(inputs, count)
    moved = np.roll(padded, count, 1)
    moved[model.state_rows] = np.roll(padded[model.state_rows], 1, 1)  # these go by row
    return moved


def _after(skipped: int, attend: Attend, *tensors: Tensor, **options: Any) -> Tensor:
    """Attention for the tokens that follow the filler, which gets zeros."""
    *queries, k_cache, v_cache = tensors
    out = attend(*(q[skipped:] for q in queries), k_cache, v_cache, **options)
    return torch.cat([out.new_zeros(skipped, *out.shape[1:]), out])


def _own_logits(model: PagedModel, tokens: Ids, far: Ids) -> tuple[Tensor, Tensor]:
    """Of each row alone, [rows, length, vocabulary]: as they are, and with nudged embeddings."""
    for attention in own_attention(unwrap(model.source)):
        reference = clone(model.source, attention)
        expected = torch.cat(list(_run_rows(reference, tokens, far, model.device)))
        if not expected.isnan().any():
            break
    nudge_embeddings(unwrap(reference))
    return expected, torch.cat(list(_run_rows(reference, tokens, far, model.device)))


def _run_rows(reference: Any, tokens: Ids, far: Ids, device: torch.device) -> Iterator[Tensor]:
    for index, row in enumerate(upload_array(tokens, device)[:, None]):
        extra = {}
        if index == _FAR_ROW:  # without a mask, a jump in the positions would begin a new row
            positions = upload_array(far, device)[:, None].squeeze(0)
            extra = {"position_ids": positions, "attention_mask": torch.ones_like(row)}
        yield reference(input_ids=row, use_cache=False, return_dict=True, **extra).logits
