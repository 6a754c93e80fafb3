"""Rotary position embeddings, alone or fused with the cache write."""
