"""Fewer launches for the modules that are known to compute the usual thing."""
