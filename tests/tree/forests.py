"""Seeded forests, and attention over each of their rows alone."""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention


def random_rows(seed, count=6, longest=70):
    """Each row branches off an earlier one anywhere, or repeats one, or begins a new tree."""
    random, rows = np.random.default_rng(seed), [[]]
    for _ in range(count):
        base = rows[random.integers(len(rows))]
        kept = random.choice([len(base), random.integers(len(base) + 1)])
        own = random.choice([0, 1, random.integers(longest), longest], p=[0.1, 0.1, 0.5, 0.3])
        rows.append(base[:kept] + random.integers(3, 200, own).tolist())
    return rows[1:]


def each_row_alone(q, k, v, tree, scale=None, window=None, softcap=None, sinks=None):
    """With PyTorch's attention, or as transformers does for the options that it lacks."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    scale = q.shape[2] ** -0.5 if scale is None else scale
    for row in tree.indices:
        ours = [each[row].transpose(0, 1) for each in (q, k, v)]
        ours[1:] = (each.repeat_interleave(q.shape[1] // k.shape[1], 0) for each in ours[1:])
        visible = torch.ones(len(row), len(row), dtype=torch.bool, device=q.device).tril()
        visible = visible.triu(1 - window) if window else visible
        if softcap is None and sinks is None:
            found = scaled_dot_product_attention(*(x[None] for x in ours), visible, scale=scale)[0]
        else:
            logits = ours[0] @ ours[1].mT * scale
            logits = (logits / softcap).tanh() * softcap if softcap else logits
            logits = logits.masked_fill(~visible, -torch.inf)
            if sinks is not None:
                logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(row), 1)], 2)
            found = logits.softmax(2)[..., : len(row)] @ ours[2]
        out = out.index_copy(0, row, found.transpose(0, 1))
    return out
