"""The step-size controller, on synthetic step results."""

import jax.numpy as jnp
import numpy as np
import pytest

from lyapjax.compiler.layout import ArrayLayout
from lyapjax.steppers.controller import (
    MAX_ERROR_RATIO,
    MAX_TOLERANCE,
    STALLED_ERROR_RATIO,
    TARGET_ERROR_RATIO,
    IntegralController,
    compute_max_tolerance,
)
from lyapjax.steppers.methods.base import StepResult
from lyapjax.steppers.norm import WeightedNorm

RTOL = 1e-3


def as_array(value):
    return jnp.asarray(value, jnp.float32)


def make_controller(tangent_count=1, weights=(1, 1), **fields):
    defaults = {
        "norm": WeightedNorm(ArrayLayout(2, tangent_count), as_array(weights)),
        "rtol": as_array(RTOL),
        "atol": 0.0,
        "error_order": 4,
        "min_resolved_step": 1e-6,
        "safety_margin": 0.5,
        "mean_step_size": 0.1,
    }
    return IntegralController(**defaults | fields)


def compute_error_ratio(
    controller, *, state=(1, 1), state_error=(0, 0), tangent_error=0.0, h=0.1, has_failed=False
):
    """Return the ratio for a step that leaves `state` and a tangent of norm 2 unchanged."""
    tangents = as_array(np.ones((controller.norm.layout.tangent_count, 2)))
    errors = as_array(state_error), tangent_error * tangents
    result = StepResult((as_array(state), tangents), errors, None, jnp.bool_(has_failed))
    return float(controller.compute_error_ratio(as_array(state), result, as_array(h), None))


def adapt_step_size(error_ratio, *, h=1.0, proposed_size=1.0, inflated_ratio=None):
    arguments = h, proposed_size, error_ratio, inflated_ratio or error_ratio
    return float(make_controller().adapt_step_size(*map(as_array, arguments)))


def test_error_ratio_is_relative_tangent_error_over_rtol():
    assert compute_error_ratio(make_controller(), tangent_error=RTOL / 2) == pytest.approx(0.5)


@pytest.mark.parametrize(("tangent_count", "expected"), [(0, 1), (1, 30)])
def test_state_has_tighter_tolerance_when_there_are_tangents(tangent_count, expected):
    ratio = compute_error_ratio(make_controller(tangent_count), state_error=(RTOL, RTOL))
    assert ratio == pytest.approx(expected)


def test_error_ratio_is_independent_of_units():
    expected = compute_error_ratio(make_controller(0), state=(1, 1), state_error=(0, RTOL))
    controller = make_controller(0, weights=(1, 2.0**-40))
    ratio = compute_error_ratio(controller, state=(1, 2.0**40), state_error=(0, RTOL * 2.0**40))
    assert ratio == expected


def test_absolute_tolerance_applies_to_zero_state():
    controller = make_controller(atol=1e-2)
    ratio = compute_error_ratio(controller, state=(0, 0), state_error=(1e-2, 0))
    assert ratio == pytest.approx(0.5)


def test_zero_state_is_exempt_only_in_step_below_time_resolution():
    step = {"state": (0, 0), "state_error": (1, 1)}
    assert compute_error_ratio(make_controller(), h=1e-7, **step) == 0
    assert compute_error_ratio(make_controller(), h=1e-5, **step) > 1


@pytest.mark.parametrize(
    "step", [{"has_failed": True}, {"tangent_error": np.nan}, {"tangent_error": np.inf}]
)
def test_invalid_step_is_retried_with_smaller_positive_size(step):
    ratio = compute_error_ratio(make_controller(), **step)
    assert 1 < ratio <= np.float32(MAX_ERROR_RATIO)
    assert 0 < adapt_step_size(ratio) < 1


@pytest.mark.parametrize(
    ("error_ratio", "expected"),
    [
        (TARGET_ERROR_RATIO, 1),
        (16 * TARGET_ERROR_RATIO, 0.5),
        (TARGET_ERROR_RATIO / 16, 2),
        (0, 6),
        (1e20, 0.01),
        (STALLED_ERROR_RATIO, 0),
    ],
)
def test_step_size_follows_clipped_fourth_root_of_error_ratio(error_ratio, expected):
    assert adapt_step_size(error_ratio) == pytest.approx(expected)


def test_clipped_step_changes_proposal_only_if_rejected():
    assert adapt_step_size(0.9, h=0.1) == 1
    assert adapt_step_size(16 * TARGET_ERROR_RATIO, h=0.1) == pytest.approx(0.05)


def test_inflated_ratio_prevents_growth_without_reducing_step_size():
    inflated_ratio = make_controller().inflate_error_ratio(as_array(0.01), jnp.int32(398))
    assert inflated_ratio == pytest.approx(2)
    assert adapt_step_size(0.01, inflated_ratio=2.0) == pytest.approx(1)


@pytest.mark.parametrize(("ratio", "expected"), [(0.1, False), (0.3, True), (0.7, False)])
def test_step_size_is_kept_only_near_target_ratio(ratio, expected):
    assert make_controller().can_keep_step_size(as_array(ratio), as_array(ratio)) == expected


def test_max_tolerance_falls_like_sampling_error():
    assert compute_max_tolerance(0) == MAX_TOLERANCE
    assert compute_max_tolerance(1e10) / compute_max_tolerance(1e8) == pytest.approx(0.1, rel=1e-3)
