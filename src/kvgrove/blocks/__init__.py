"""The host side of the cache: who owns which block, and which can be reused. No torch here."""
