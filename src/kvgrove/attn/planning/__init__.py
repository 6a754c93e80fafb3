"""The two planners, for the host and the GPU, and what they have in common."""
