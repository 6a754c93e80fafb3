"""At load, the rewired model must give the logits that transformers gives."""

import numpy as np
import torch
from torch import Tensor

from kvgrove.blocks.prefix_cache import PrefixCache
from kvgrove.engine.memory import KVCache
from kvgrove.engine.model import PagedModel, pack_inputs
from kvgrove.engine.planning import Planning
from kvgrove.engine.survey import refusal
from kvgrove.models.clone import clone
from kvgrove.runtime.uploads import upload_array

_ROWS = 4
_CHUNKS = (2, 1, 1)
_LENGTH = sum(_CHUNKS)
# Well above the rounding of a deep model. A layer that mixes up its rows is off by far more.
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.05, torch.bfloat16: 0.2}


def check_against_transformers(model: PagedModel, block_size: int) -> None:
    """Run a few rows, packed and in chunks, and refuse the model if its logits change."""
    tokens = np.random.default_rng(0).integers(model.vocab_size // 2, size=(_ROWS, _LENGTH))
    try:
        got = _paged_logits(model, tokens.tolist(), block_size).float()
    except (TypeError, ValueError, AttributeError) as error:
        raise refusal(model.source, error) from error
    if not got.isfinite().all():
        raise refusal(model.source, f"its logits are not finite in {model.dtype}")

    # Eager attention rounds its scores to the model's dtype, and SDPA leaves out soft caps.
    for attention in ("eager", "sdpa") if model.source._supports_sdpa else ("eager",):
        reference = clone(model.source, attention)
        logits = reference(
            upload_array(tokens, model.device), use_cache=False, return_dict=True
        ).logits
        expected = logits[:, np.cumsum(_CHUNKS) - 1].float()
        # The median, since rounding may send a token to another expert.
        distance = float(((got - expected).norm(dim=2) / expected.norm(dim=2)).median())
        if not distance > _TOLERANCE[model.dtype] and expected.isfinite().all():
            return
    raise refusal(model.source, f"on a paged cache its logits are off by {distance:.1%}")


def _paged_logits(model: PagedModel, tokens: list[list[int]], block_size: int) -> Tensor:
    """[rows, chunks, vocabulary]: the logits at the end of each chunk."""
    blocks = PrefixCache(_ROWS * -(-_LENGTH // block_size), block_size)
    cache = KVCache(model.layers, model.dtype, model.device, block_size, blocks.num_blocks)
    planning = Planning(model.layers, model.device, block_size, _ROWS, _LENGTH)
    sequences, logits = [blocks.admit(row) for row in tokens], []
    for chunk in _CHUNKS:
        batch = blocks.batch(sequences, [chunk] * _ROWS)
        inputs = upload_array(pack_inputs(batch, model.has_mrope), model.device)
        ends = upload_array(batch.query_lens.cumsum(dtype=np.int64) - 1, model.device)
        logits.append(model(inputs, cache, planning.fresh(batch), ends))
        if len(logits[-1]) != _ROWS:
            raise ValueError("it does not take logits_to_keep")
        blocks.commit(batch)
    return torch.stack(logits, 1)
