"""Attention in CUDA C++. Importing `launch` needs NVRTC, and `backend` does not."""
