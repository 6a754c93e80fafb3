"""What changes a sample's logits before the draw: biases, penalties, bans and grammars.

The host lists the few logits that change, so a step costs the same few launches for any batch.
"""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgrove.engine.grammar import Grammar, fault, fill_masks
from kvgrove.engine.params import SamplingParams
from kvgrove.runtime.uploads import upload_array

Edit = tuple[int, Any, Any]  # a row; some of its tokens; a number for all of them, or one each


class Rules:
    """What all samples of a request have in common."""

    def __init__(
        self,
        params: SamplingParams,
        prompt: list[int],
        stop_tokens: Sequence[int],
        bad_words: Sequence[Sequence[int]],
        grammar: Grammar | None,
        vocab_size: int,
    ) -> None:
        self.params, self.stop_tokens, self.grammar = params, stop_tokens, grammar
        self.prompt = np.unique(prompt) if params.repetition_penalty != 1 else None
        bias = params.logit_bias or {}
        self.bias = (np.array([*bias], int), np.array([*bias.values()])) if bias else None
        self.bad_endings: dict[tuple[int, ...], list[int]] = defaultdict(list)  # by what precedes
        for *start, last in bad_words:
            self.bad_endings[tuple(start)].append(last)
        self.start_lengths = {len(start) for start in self.bad_endings}
        self.allowed = None
        if params.allowed_token_ids is not None:
            bits = np.zeros(vocab_size + -vocab_size % 32, bool)
            bits[list(params.allowed_token_ids)] = True
            self.allowed = np.packbits(bits, bitorder="little").view(np.int32)


class Processor:
    """Follows one sample."""

    def __init__(self, rules: Rules) -> None:
        self.rules, self.tokens = rules, array("i")
        self.matcher = rules.grammar.start() if rules.grammar else None
        self.prompt: Tensor | None = None  # that of its rules, on the device once it is needed

    def accept(self, token: int) -> str | None:
        """Returns why the grammar cannot go on, if it has grown too complex to follow."""
        self.tokens.append(token)
        if self.matcher and not self.matcher.consume_token(token):
            return fault(self.matcher)
        return None

    def banned(self) -> list[int]:
        rules, count = self.rules, len(self.tokens)
        must_go_on = count < rules.params.min_tokens
        can_go_on = must_go_on and not (self.matcher and self.matcher.is_stopped())
        found = [*rules.stop_tokens] if can_go_on else []
        for length in rules.start_lengths:
            if length <= count:
                found += rules.bad_endings.get(tuple(self.tokens[count - length :]), ())
        return found


def process(logits: Tensor, processors: Sequence[Processor | None]) -> None:
    """Change float32 [draws, vocabulary] in place, in vLLM's order."""
    rows = [(row, each) for row, each in enumerate(processors) if each]
    biases: list[Edit] = []
    repeats: list[Edit] = []
    prompts: list[Edit] = []
    presences: list[Edit] = []
    additions: list[Edit] = []
    for row, each in rows:
        rules, params, drawn = each.rules, each.rules.params, np.array(each.tokens)
        if rules.bias:
            biases.append((row, *rules.bias))
        if rules.prompt is not None:
            if each.prompt is None:
                each.prompt = upload_array(rules.prompt, logits.device)
            repeats.append((row, drawn, params.repetition_penalty))
            prompts.append((row, each.prompt, params.repetition_penalty))
        if params.presence_penalty:
            presences.append((row, drawn, params.presence_penalty))
        if params.frequency_penalty:
            additions.append((row, drawn, -params.frequency_penalty))
        if banned := each.banned():
            additions.append((row, banned, -math.inf))

    def assign(change: Callable[[Tensor, Tensor], Tensor], at: Tensor, by: Tensor) -> None:
        flat.index_copy_(0, at, change(flat[at], by))  # once, if listed twice

    flat = logits.view(-1)
    if biases:
        assign(torch.add, *_upload(biases, logits))
    if repeats:
        seen = zip(_upload(repeats, logits), _spread(prompts, logits), strict=True)
        assign(lambda x, by: torch.where(x > 0, x / by, x * by), *map(torch.cat, seen))
    if presences:
        assign(torch.sub, *_upload(presences, logits))
    if additions:
        flat.index_add_(0, *_upload(additions, logits))
    # Apart, since a grammar's mask may end before the vocabulary does.
    _keep_allowed(logits, [(row, each) for row, each in rows if each.matcher])
    listed = [(row, each) for row, each in rows if each.rules.allowed is not None]
    _keep_allowed(logits, [(row, each) for row, each in listed if not each.matcher])


def _upload(edits: list[Edit], logits: Tensor) -> tuple[Tensor, Tensor]:
    """Indices into the flattened logits, and a number for each."""
    width = logits.shape[1]
    places = np.concatenate(
        [row * width + np.asarray(tokens, np.int64) for row, tokens, _ in edits]
    )
    numbers = np.concatenate([np.full(len(tokens), by, np.float32) for _, tokens, by in edits])
    return upload_array(places, logits.device), upload_array(numbers, logits.device)


def _spread(edits: list[Edit], logits: Tensor) -> tuple[Tensor, Tensor]:
    """The same for tokens that are on the device: prompts are too long to list in every step."""
    rows, tokens, numbers = zip(*edits, strict=True)
    starts = np.array(rows) * logits.shape[1]
    listed = (starts, np.array([*map(len, tokens)]), np.array(numbers, np.float32))
    first, counts, by = (upload_array(each, logits.device) for each in listed)
    joined = torch.cat(tokens)
    owners = torch.repeat_interleave(counts, output_size=len(joined))
    return first[owners] + joined, by[owners]


def _keep_allowed(logits: Tensor, rows: list[tuple[int, Processor]]) -> None:
    if not rows:
        return
    (count, width), device = logits.shape, logits.device
    sizes = [each.rules.grammar.vocab_size for _, each in rows if each.rules.grammar]
    words = -(-max(sizes, default=width) // 32)
    # Megabytes in every step, so they are written where they will be uploaded from.
    staged = torch.empty(count, words, dtype=torch.int32, device="cpu", pin_memory=logits.is_cuda)
    masks, matchers = staged.numpy(), [(each.matcher, row) for row, each in rows if each.matcher]
    masks[np.setdiff1d(np.arange(count), [row for _, row in matchers])] = -1
    if matchers:
        fill_masks(masks, matchers)
    for row, each in rows:
        if (allowed := each.rules.allowed) is not None:
            masks[row, : len(allowed)] &= allowed[:words]
            masks[row, len(allowed) :] = 0
    packed = staged.to(device, non_blocking=True).view(torch.uint8)
    banned = (packed[..., None] & 1 << torch.arange(8, dtype=torch.uint8, device=device)) == 0
    logits[:, : 32 * words].masked_fill_(banned.flatten(1)[:, :width], -math.inf)
    if width > 32 * words:  # a head may have more rows than the tokenizer has tokens
        beyond = upload_array(np.array([row for row, _ in rows]), device)
        logits[:, 32 * words :].index_fill_(0, beyond, -math.inf)
