"""Attention in Triton. Importing `launch` imports Triton, and `backend` does not."""
