"""Derivatives of a run, computed from a replay of its steps."""
