"""The result classes, their display and their file format."""
