"""The planner for the host, compiled with Numba. Start at `build.py`."""
