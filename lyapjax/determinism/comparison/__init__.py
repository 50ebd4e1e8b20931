"""The implementation of `compare`."""
