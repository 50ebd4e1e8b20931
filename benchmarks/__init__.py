"""Benchmarks and validation experiments. Run `python -m benchmarks --help` in a clone."""
