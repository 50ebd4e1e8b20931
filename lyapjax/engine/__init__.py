"""Benettin's QR method, its diagnostics, and its execution on cores and devices."""
