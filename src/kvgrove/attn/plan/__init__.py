"""A plan and its format: what the planners write, and the backends read."""
