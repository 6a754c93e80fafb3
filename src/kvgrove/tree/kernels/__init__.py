"""Triton kernels for attention over a prefix tree."""
