"""The stages of a run: preparation, transient, measurement and stopping."""
