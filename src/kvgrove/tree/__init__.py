"""Sequences packed so that each distinct prefix is there once, and attention over them."""
