"""Jumps of a vector field, and the smooth branches between them."""
