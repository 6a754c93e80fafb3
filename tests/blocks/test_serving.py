"""A toy model served through the prefix cache and the real ops, against one with no cache."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import kvgrove as kg

LAYERS, Q_HEADS, KV_HEADS, DIM, VOCAB, BLOCK_SIZE = 2, 4, 2, 8, 11, 4
WIDTH = Q_HEADS * DIM


class Model:
    """The second layer's KV depends on the whole prefix, so a wrong hit changes the logits."""

    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.tokens, self.positions = torch.randn(2, 64, WIDTH, generator=generator)
        shape = LAYERS, WIDTH, (Q_HEADS + 2 * KV_HEADS) * DIM
        self.projections = torch.randn(shape, generator=generator) / WIDTH**0.5

    def logits(self, tokens, positions, attend):
        hidden = self.tokens[tokens] + self.positions[positions]
        for layer, projection in enumerate(self.projections):
            heads = (hidden @ projection).unflatten(1, (-1, DIM))
            hidden = hidden + attend(layer, *heads.split([Q_HEADS, KV_HEADS, KV_HEADS], 1)).flatten(
                1
            )
        return hidden @ self.tokens[:VOCAB].T / WIDTH**0.5


def dense_attention(layer, *qkv):
    out = torch.nn.functional.scaled_dot_product_attention(
        *(heads.transpose(0, 1) for heads in qkv), is_causal=True, enable_gqa=True
    )
    return out.transpose(0, 1)


class Server:
    def __init__(self, cache):
        self.cache, self.model, self.transfers = cache, Model(), Counter()
        self.device, self.host = (
            torch.full((2, LAYERS, blocks, BLOCK_SIZE, KV_HEADS, DIM), torch.nan)
            for blocks in (cache.num_blocks, cache.num_host_blocks)
        )

    def transfer(self):
        for kind, pairs in self.cache.take_transfers():
            self.transfers[kind] += 1
            if kind == "copy":
                kg.cache_ops.copy_blocks(list(self.device[0]), list(self.device[1]), pairs)
                continue
            for device, host in zip(
                self.device.flatten(0, 1), self.host.flatten(0, 1), strict=True
            ):
                source, target = (device, host) if kind == "swap_out" else (host, device)
                kg.cache_ops.swap_blocks(source, target, pairs)

    def step(self, sequences, query_lens=None):
        """Compute and check pending tokens, and return the logits of each sequence's last."""
        self.transfer()
        batch = self.cache.batch(sequences, query_lens)
        # Causal attention: each new token is a row, which reads up to its own position.
        plan = kg.plan(
            batch.block_table.repeat(batch.query_lens, axis=0),
            batch.positions + 1,
            num_q_heads=Q_HEADS,
            num_kv_heads=KV_HEADS,
            head_dim=DIM,
            block_size=BLOCK_SIZE,
            device="cpu",
        )

        def paged_attention(layer, q, k, v):
            kg.cache_ops.reshape_and_cache_flash(k, v, *self.device[:, layer], batch.slots)
            return kg.attention(q, *self.device[:, layer], plan)

        logits = self.model.logits(batch.tokens, batch.positions, paged_attention)
        self.cache.commit(batch)

        rows = logits.split(batch.query_lens.tolist())
        for sequence, length, row in zip(sequences, batch.seq_lens, rows, strict=True):
            dense = self.model.logits(sequence.tokens[:length], np.arange(length), dense_attention)
            torch.testing.assert_close(row, dense[-len(row) :])
        return torch.stack([row[-1] for row in rows])


@pytest.mark.parametrize("eviction", ["lru", "learned"])
def test_serving_equals_dense_attention(eviction):
    cache = kg.PrefixCache(18, BLOCK_SIZE, eviction=eviction, num_host_blocks=12)
    server, rng = Server(cache), random.Random(0)
    chats = [rng.choices(range(VOCAB), k=rng.randint(5, 12)) for _ in range(6)]
    for _ in range(30):
        chat = rng.randrange(len(chats))
        first = cache.admit(chats[chat][:18] + rng.choices(range(VOCAB), k=rng.randint(0, 3)))
        while first.num_pending:
            logits = server.step([first], [min(first.num_pending, 7)])

        samples = [first, *cache.fork(first, 2)]
        cache.append_each(samples, logits[0].topk(3).indices)
        for step in range(4):
            cache.append_each(samples, server.step(samples).argmax(1))
            if step == 1:
                cache.truncate(samples[1], len(samples[1]) - rng.randint(2, 5))
                cache.append(samples[1], rng.randrange(VOCAB))
        chats[chat] = rng.choice(samples).tokens
        for sample in samples:
            cache.release(sample)

    stats = cache.stats
    assert cache.num_free_blocks == cache.num_blocks
    assert set(server.transfers) == {"copy", "swap_out", "swap_in"}
    assert stats.hit_tokens > stats.host_hit_tokens > 0
    assert stats.evicted_blocks > stats.dropped_blocks > 0
