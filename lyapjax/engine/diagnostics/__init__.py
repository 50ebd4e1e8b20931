"""Checks on a finished run, and the classification of its motion."""
