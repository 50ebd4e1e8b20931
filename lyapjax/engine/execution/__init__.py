"""The three modes of execution: eager, traced and batched."""
