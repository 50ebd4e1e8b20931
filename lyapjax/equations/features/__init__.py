"""Narrow pulses and steep layers of a vector field, which a step could skip."""
