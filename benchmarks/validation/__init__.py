"""Accuracy experiments, each run as `python -m benchmarks.validation.NAME`."""
