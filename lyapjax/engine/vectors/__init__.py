"""Lyapunov vectors, from a recorded forward run that is then traversed backward."""
