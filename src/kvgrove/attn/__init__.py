"""Attention over a paged cache: plan once a step, attend once a layer."""
