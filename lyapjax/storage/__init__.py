"""Atomic files, archives and checkpoints."""
