"""Timing, result files, comparisons and reports. Nothing here depends on a particular problem."""
