"""Advancing a state together with its tangent vectors, for each type of system."""
