"""Assertions on exponents, derivatives and input validation."""

import traceback
from pathlib import Path

import jax
import numpy as np

import lyapjax as lj


def assert_exponents_agree(result, expected, uncertainty=0.0, *, max_error):
    """Assert that the leading exponents are within four standard errors of `expected`.

    `uncertainty` is the standard error of `expected`. The standard errors of `result` must be below
    `max_error`, because a large error would make the comparison vacuous.
    """
    exponent_count = len(expected)
    error = np.asarray(result.error)[:exponent_count]
    assert np.all(error < max_error), result
    distance = np.abs(np.asarray(result.exponents)[:exponent_count] - expected)
    assert np.all(distance <= 4 * np.hypot(error, uncertainty)), result


def assert_derivatives_agree(function, x, *, step=1e-5, rtol=1e-5):
    """Assert that forward- and reverse-mode derivatives at `x` match a central difference."""
    expected = (function(x + step) - function(x - step)) / (2 * step)
    for mode in (jax.jacfwd, jax.jacrev):
        np.testing.assert_allclose(mode(function)(x), expected, rtol=rtol, atol=rtol / 100)


def call_unless_rejected(function, *other_error_types):
    """Return `function()`, or None if a `raise` statement in lyapjax rejects the input.

    An error raised by a dependency propagates, because it shows that validation is missing. The
    exception is `OSError`, which counts as a rejection if it is in `other_error_types`.
    """
    try:
        return function()
    except (ValueError, TypeError, lj.ComputationError, *other_error_types) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_in_package = Path(lj.__file__).parent in Path(frame.filename).parents
        if not (isinstance(error, OSError) or (is_in_package and frame.line.startswith("raise "))):
            raise
        return None
