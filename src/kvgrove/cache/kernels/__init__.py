"""The Triton kernels of the cache ops, each with the function that launches it."""
