"""Adaptation of the QR interval to the precision that a cycle loses."""

import jax
import numpy as np
import pytest

from lyapjax.engine.qr.interval_control import MAX_QR_INTERVAL, adapt_qr_interval

adapt = jax.jit(adapt_qr_interval)


@pytest.mark.parametrize(
    ("qr_interval", "step_count", "loss_ratio", "expected"),
    [
        pytest.param(16, 16, 1.0, 16, id="unchanged within budget"),
        pytest.param(16, 16, 0.1, 21, id="increased below budget"),
        pytest.param(16, 5, 0.1, 16, id="not increased after a short cycle"),
        pytest.param(16, 16, 1.5, 13, id="decreased above budget"),
        pytest.param(16, 16, 2.0, 8, id="halved after a rejection"),
        pytest.param(1, 1, np.inf, 1, id="at least one"),
        pytest.param(60, 60, 0.0, MAX_QR_INTERVAL, id="at most the maximum"),
    ],
)
def test_qr_interval_follows_loss_ratio(qr_interval, step_count, loss_ratio, expected):
    assert adapt(np.int32(qr_interval), np.int32(step_count), np.float32(loss_ratio)) == expected
