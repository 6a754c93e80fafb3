"""Adapts a transformers model to packed rows. Knows no cache and no scheduler."""
