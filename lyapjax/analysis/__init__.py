"""The public analysis functions, one in each module."""
