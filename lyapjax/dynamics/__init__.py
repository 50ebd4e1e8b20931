"""The public classes that define a dynamical system."""
