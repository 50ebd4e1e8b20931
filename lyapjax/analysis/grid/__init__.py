"""Running an analysis for every cell of a grid of parameters and initial states."""
