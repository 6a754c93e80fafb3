"""Makes a model's own forward and backward passes compute each distinct token once."""
