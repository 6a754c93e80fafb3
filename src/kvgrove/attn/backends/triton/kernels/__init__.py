"""The Triton kernels of attention. Importing them imports Triton."""
