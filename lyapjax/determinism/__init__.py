"""Diagnosis of differences between rollouts of one model, and bit-reproducible rollouts."""

from lyapjax.determinism.comparison.compare import compare
from lyapjax.determinism.comparison.report import Diagnosis, Report
from lyapjax.determinism.ensemble import BlowUp, blow_up, flax_rollouts
from lyapjax.determinism.exact import exact_rollout
from lyapjax.determinism.inference.infer import InferredNetwork, infer

__all__ = [
    "BlowUp",
    "Diagnosis",
    "InferredNetwork",
    "Report",
    "blow_up",
    "compare",
    "exact_rollout",
    "flax_rollouts",
    "infer",
]
