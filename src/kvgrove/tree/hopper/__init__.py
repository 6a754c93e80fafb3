"""Tree attention for Hopper, in CUDA."""
