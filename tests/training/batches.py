"""Batches that share prefixes, and what a model makes of each of their rows alone."""

import torch

from tests.tiny import END, random_tokens

_PROMPT, _OTHER = random_tokens(19), random_tokens(12, 1)
ROWS = [
    _PROMPT + random_tokens(6, 2),
    _OTHER + random_tokens(3, 3),
    _PROMPT + random_tokens(2, 2) + random_tokens(9, 4),
    _PROMPT[:11],
    _PROMPT + random_tokens(1, 5),
    _OTHER + random_tokens(3, 3),
    [7, 8],
]
DISTINCT = len({tuple(row[: end + 1]) for row in ROWS for end in range(len(row))})
TOKENS = sum(map(len, ROWS))


def padded(rows=ROWS, side="right"):
    """With padding on the left, the right, both sides, or in the middle."""
    width = max(map(len, rows)) + 1
    ids, mask = torch.full((len(rows), width), END), torch.zeros(len(rows), width, dtype=torch.long)
    for line, row in enumerate(rows):
        spare, columns = width - len(row), torch.arange(len(row))
        shifts = {"right": 0, "left": spare, "both": spare // 2, "middle": spare * (columns > 0)}
        ids[line, columns + shifts[side]] = torch.tensor(row)
        mask[line, columns + shifts[side]] = 1
    return {"input_ids": ids, "attention_mask": mask}


def padding_free(rows=ROWS):
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    return {
        "input_ids": torch.cat([*map(torch.tensor, rows)])[None],
        "position_ids": positions[None],
    }


def logits_of(model, batch, **options):
    """[tokens, vocabulary], without the padding."""
    logits = model(**{k: v.to(model.device) for k, v in batch.items()}, **options).logits
    mask = batch.get("attention_mask", torch.ones(logits.shape[:2]))
    return logits[mask.bool()]


def logits_alone(model, rows=ROWS):
    alone = ({"input_ids": torch.tensor([row])} for row in rows)
    return torch.cat([logits_of(model, row, use_cache=False) for row in alone])


def loss_of(logits):
    """Each token of each row has a target of its own, as the first of each sample does."""
    targets = torch.tensor(random_tokens(len(logits), 9), device=logits.device)
    return torch.nn.functional.cross_entropy(logits.float(), targets)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def outcome(model, logits):
    return {"logits": logits.detach(), **gradients(model, loss_of(logits))}


def assert_same(got, expected, tolerance=1e-4):
    """Each tensor within a share of its own size, so that small gradients count too."""
    assert got.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (got[name] - wanted).norm() <= tolerance * wanted.norm() + 1e-7, name
