"""Methods for Lyapunov exponents that share no code with lyapjax, used by `references`.

Each `estimate_*` function returns the exponents, their standard errors, and a description of the
method, which the catalog stores as the reference's `origin`.
"""

import heyoka
import numpy as np
from scipy.integrate import solve_ivp

SEPARATION = 1e-8
LANE_COUNT, BLOCK_COUNT = 8, 8


def summarize_samples(samples, origin):
    return samples.mean(0), samples.std(0, ddof=1) / np.sqrt(len(samples)), origin


def orthonormalize(tangents):
    q, r = np.linalg.qr(tangents)
    return q, np.log(np.abs(np.diagonal(r, axis1=-2, axis2=-1)))


def estimate_with_taylor(field, x0, duration, interval):
    """Integrate `field(t, *x)` and its variational equations with heyoka's Taylor method."""
    n, rng = len(x0), np.random.default_rng(0)
    x = heyoka.make_vars(*(f"x{i}" for i in range(n)))
    equations = heyoka.var_ode_sys(
        list(zip(x, field(heyoka.time, *x), strict=True)), heyoka.var_args.vars
    )
    starts = np.array(x0, float)[:, None] + 1e-9 * rng.normal(size=(n, LANE_COUNT))
    solver = heyoka.taylor_adaptive_batch(equations, starts, tol=1e-12, compact_mode=True)
    tangents = solver.state[n:].reshape(n, n, LANE_COUNT).transpose(2, 0, 1)
    interval_count = round(duration / interval / LANE_COUNT / BLOCK_COUNT)
    growth = np.zeros((1 + BLOCK_COUNT, LANE_COUNT, n))
    for block in growth:
        for _ in range(interval_count):
            solver.propagate_for(float(interval))
            tangents[:], logs = orthonormalize(tangents)
            block += logs
    origin = f"heyoka, variational equations, {duration:,.0f} time units"
    return summarize_samples(growth[1:].reshape(-1, n) / (interval_count * interval), origin)


def estimate_from_neighbors(
    advance, x0, *, k=None, orbit_count=256, interval_count, transient_count, interval=1, origin
):
    """Advance k neighbors of each orbit, and orthonormalize their offsets after each interval.

    `advance(t, x, rng)` takes and returns the shape (n, 1 + k, orbit_count), and must apply the
    same noise to an orbit and its neighbors. No derivative is taken, so events need no saltation
    matrix. `interval_count` and `transient_count` are numbers of intervals.
    """
    n, rng = len(x0), np.random.default_rng(0)
    x = np.array(x0, float)[:, None, None] + 1e-6 * rng.normal(size=(n, 1, orbit_count))
    basis, growth = orthonormalize(rng.normal(size=(orbit_count, n, k or n)))[0], 0
    for i in range(transient_count + interval_count):
        advanced = advance(
            i * interval, np.hstack([x, x + SEPARATION * basis.transpose(1, 2, 0)]), rng
        )
        x = advanced[:, :1]
        basis, logs = orthonormalize((advanced[:, 1:] - x).transpose(2, 0, 1) / SEPARATION)
        growth += logs * (i >= transient_count)
    duration = interval_count * interval
    origin = f"NumPy, {origin}, neighbors of {orbit_count} orbits of length {duration:,.0f}"
    return summarize_samples(growth / duration, origin)


def estimate_map(apply_map, x0, interval_count=20_000, **settings):
    """Estimate the exponents of the map `apply_map(rng, *x)`."""

    def advance(t, x, rng):
        return np.array(apply_map(rng, *x))

    return estimate_from_neighbors(
        advance,
        x0,
        interval_count=interval_count,
        transient_count=500,
        origin="iteration",
        **settings,
    )


def take_rk4_step(field, t, x, h):
    a = np.asarray(field(t, x))
    b = np.asarray(field(t + h / 2, x + h / 2 * a))
    c = np.asarray(field(t + h / 2, x + h / 2 * b))
    return x + h / 6 * (a + 2 * (b + c) + np.asarray(field(t + h, x + h * c)))


def estimate_with_stepper(step, x0, *, h, step_count, origin, **settings):
    """Apply `step(t, x, h, rng)` `step_count` times in each interval."""

    def advance(t, x, rng):
        for i in range(step_count):
            x = step(t + i * h, x, h, rng)
        return x

    return estimate_from_neighbors(
        advance, x0, interval=h * step_count, origin=f"{origin} at {h:g}", **settings
    )


def estimate_with_rk4(field, x0, **settings):
    return estimate_with_stepper(
        lambda t, x, h, rng: take_rk4_step(field, t, x, h), x0, origin="RK4", **settings
    )


def estimate_with_noise(drift, sigma, x0, **settings):
    """Use Strang splitting: half of the additive noise, an RK4 step, and the other half."""

    def step(t, x, h, rng):
        first, second = sigma * np.sqrt(h / 2) * rng.normal(size=(2, len(x), 1, x.shape[2]))
        return take_rk4_step(drift, t, x + first, h) + second

    return estimate_with_stepper(step, x0, origin="noise split from RK4", **settings)


def estimate_with_events(field, guard, reset, x0, *, mode=None, **settings):
    """Replace x by `reset(x)` where `guard(x)` rises through zero.

    `mode(x)` returns an additional variable that is constant between events. An event is located
    by bisection followed by chord iterations.
    """

    def step(t, x, h, rng):
        x = x if mode is None else np.concatenate([x, mode(x)[None]])
        end = take_rk4_step(field, t, x, h)
        if (has_event := guard(end) > 0).any():
            start, lower, upper = (
                x[:, has_event],
                np.zeros(has_event.sum()),
                np.full(has_event.sum(), h),
            )
            for _ in range(8):
                middle = (lower + upper) / 2
                past = guard(take_rk4_step(field, t, start, middle)) > 0
                lower, upper = np.where(past, lower, middle), np.where(past, middle, upper)
            upper_value = guard(take_rk4_step(field, t, start, upper))
            slope = (upper_value - guard(take_rk4_step(field, t, start, lower))) / (upper - lower)
            for _ in range(4):
                upper = upper - guard(take_rk4_step(field, t, start, upper)) / slope
            end[:, has_event] = take_rk4_step(
                field, t + upper, reset(take_rk4_step(field, t, start, upper)), h - upper
            )
        return end[: len(x0)]

    return estimate_with_stepper(step, x0, origin="RK4 with located events", **settings)


def estimate_with_delays(field, delays, x0, *, h, step_count, **settings):
    """Integrate the scalar `field(x, *past)` by RK4, on a grid that contains every delay.

    The state is the history on that grid, and cubic interpolation gives its midpoints.
    """
    lags = [round(delay / h) for delay in delays]
    history_length = max(lags) + 2

    def advance(t, history, rng):
        values = list(history)
        for _ in range(step_count):
            stencils = [values[-lag - 2 : -lag + 2] for lag in lags]
            midpoints = [(9 * (b + c) - a - d) / 16 for a, b, c, d in stencils]
            past = {0: [p[1] for p in stencils], h / 2: midpoints, h: [p[2] for p in stencils]}
            values.append(
                take_rk4_step(lambda s, x, past=past: field(x, *past[s]), 0, values[-1], h)
            )
        return np.array(values[-history_length:])

    return estimate_from_neighbors(
        advance,
        [x0] * history_length,
        k=4,
        interval=h * step_count,
        origin=f"RK4 at {h:g}",
        **settings,
    )


def estimate_limit_cycle(field, x0, level, duration):
    """Integrate a cycle of two or three variables between two crossings of x₁ = `level`.

    The exponents sum to the mean divergence. In three dimensions the first two sum to the growth
    rate of an area element, whose normal satisfies w' = (tr J − Jᵀ) w.
    """
    n = len(x0)

    def evaluate_extended(t, y):
        x, w = y[:n], y[n : 2 * n]
        jacobian = np.imag(field(*(x[:, None] + 1e-100j * np.eye(n)))) * 1e100
        rate = w @ jacobian @ w / (w @ w)
        trace = np.trace(jacobian)
        return [*field(*x), *(rate * w - w @ jacobian), trace - rate, rate]

    def evaluate_section(t, y):
        return y[0] - level

    evaluate_section.direction, estimates = 1, []  # Upward crossings only.
    for rtol in 1e-9, 1e-11:
        start = [*x0, *np.ones(n), 0, 0]
        solution = solve_ivp(
            evaluate_extended,
            (0, duration),
            start,
            "LSODA",
            events=evaluate_section,
            rtol=rtol,
            atol=rtol,
        )
        rates = np.diff(solution.y_events[0][-2:, -2:], axis=0)[0] / np.diff(
            solution.t_events[0][-2:]
        )
        estimates.append(np.array([0, *rates] if n == 3 else [0, sum(rates)]))
    error = np.maximum(np.abs(estimates[1] - estimates[0]), 1e-7 * np.abs(estimates[1]))
    return estimates[1], error, "SciPy's LSODA over one period"
