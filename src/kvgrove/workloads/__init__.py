"""Batches and request traces to measure with: read from files, or made up."""
