"""Matplotlib plots of results. Each draws on `ax`, or on a new figure, and returns the axes."""

from lyapjax.plot.divergence import error_growth, rollouts
from lyapjax.plot.lyapunov_vectors import angles, vectors
from lyapjax.plot.orbits import attractor
from lyapjax.plot.point_clouds import bifurcation, section
from lyapjax.plot.scalar_fields import ftle, gali, sali
from lyapjax.plot.spectra import convergence, spectrum
from lyapjax.plot.surrogates import predictions, quantiles
from lyapjax.plot.sweeps import sweep

__all__ = [
    "angles",
    "attractor",
    "bifurcation",
    "convergence",
    "error_growth",
    "ftle",
    "gali",
    "predictions",
    "quantiles",
    "rollouts",
    "sali",
    "section",
    "spectrum",
    "sweep",
    "vectors",
]
