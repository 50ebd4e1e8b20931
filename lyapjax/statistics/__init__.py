"""Estimators and standard errors, on plain arrays."""
