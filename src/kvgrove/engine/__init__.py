"""Generation on transformers' own model classes."""
