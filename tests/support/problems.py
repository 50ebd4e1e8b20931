"""Preparing a `Problem` outside any analysis function."""

from lyapjax.engine.drivers.options import RunOptions, RunSpec
from lyapjax.engine.drivers.problem import prepare_problem
from lyapjax.steppers.base import Accuracy


def prepare_test_problem(system, tolerance=1e-6, **options):
    """Return the context manager of `prepare_problem`, for the `RunOptions` in `options`."""
    spec = RunSpec(Accuracy(tolerance, tolerance), lengths={})
    return prepare_problem(system, None, spec, RunOptions(progress=False, **options))
