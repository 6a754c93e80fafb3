"""Benchmarks, and the workloads, timers and reports that they share."""
