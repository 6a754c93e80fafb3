"""Plug-ins that other engines load."""
