"""The contract of `AbstractStepper`, for each type of system."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lyapjax as lj
from lyapjax.compiler.loop_context import LoopContext
from lyapjax.steppers.base import AdvanceRequest
from lyapjax.steppers.tape import Tape
from tests.support.problems import prepare_test_problem

MAX_STEPS = 6


def compute_decay(t, x, params):
    return -x


DECAY = lj.Flow(compute_decay, x0=[1.0])
SYSTEMS = {
    "map": lj.Map(lambda t, x, params: x / np.e, x0=[1.0]),
    "fixed": DECAY.replace(dt=0.1),
    "adaptive": DECAY,
    "events": lj.Flow(lambda t, x, params: -x - jnp.sign(x - 0.9999) / 10, x0=[1.0]),
    "delay": lj.DelayFlow(lambda t, x, delayed, params: -delayed, delay=0.5, x0=[1.0], dt=0.1),
    "stochastic": lj.StochasticFlow(
        compute_decay, diffusion=lambda t, x, params: x / 10, x0=[1.0], dt=0.1, calculus="ito"
    ),
    "stroboscopic": lj.stroboscopic_map(DECAY.replace(dt=0.1), 0.25),
}


@pytest.fixture(autouse=True)
def enable_x64():
    with jax.enable_x64():
        yield


def make_stepper(system):
    """Return the stepper of `system` for one tangent, and its initial state."""
    with prepare_test_problem(system, tolerance=1e-8, k=1) as problem:
        return problem.stepper, problem.start


@functools.cache
def make_runner(name):
    """Return the stepper, and a function that advances its initial point by `max_time`."""
    stepper, start = make_stepper(SYSTEMS[name])
    layout, time = stepper.layout, np.int32(0) if stepper.traits.is_discrete else np.float64(0)
    point = stepper.init(start, time, np.ones((1, layout.state_size)))
    width = Tape.get_row_width(layout, stepper.hints.tape_extra_count)

    @jax.jit
    def advance(stepper, point, time, max_time):
        tape = Tape(jnp.zeros((MAX_STEPS + 1, width)), jnp.int32(0))
        request = AdvanceRequest(
            time, max_time, jnp.int32(MAX_STEPS), jnp.float64(0), jnp.bool_(False), tape=tape
        )
        return stepper.advance(jax.tree.map(layout.split, point), request, LoopContext())

    return stepper, lambda max_time: advance(stepper, point, time, np.float64(max_time))


@pytest.mark.parametrize("name", SYSTEMS)
def test_advance_stops_after_max_steps(name):
    _, advance = make_runner(name)
    result = advance(1000)
    assert result.step_count == MAX_STEPS
    assert 0 < result.elapsed < 1000
    assert not result.has_solver_failed
    assert not result.fault


@pytest.mark.parametrize("name", SYSTEMS)
def test_idle_lane_takes_no_step(name):
    _, advance = make_runner(name)
    result = advance(0)
    assert result.step_count == result.elapsed == result.tape.entry_count == 0
    assert result.point.state[0] == 1


@pytest.mark.parametrize(
    ("name", "max_time", "duration"),
    [("map", 3, 3), ("fixed", 2.5, 0.25), ("adaptive", 0.01, 0.01), ("stroboscopic", 2, 0.5)],
)
def test_advance_ends_exactly_at_max_time(name, max_time, duration):
    _, advance = make_runner(name)
    result = advance(max_time)
    assert result.elapsed == max_time
    np.testing.assert_allclose(jax.tree.leaves(result.point.y), np.exp(-duration), rtol=1e-6)


@pytest.mark.parametrize("name", SYSTEMS)
def test_replay_of_each_tape_entry_gives_next_entry(name):
    stepper, advance = make_runner(name)
    tape = advance(1000).tape
    time_type = np.int32 if stepper.traits.is_discrete else np.float64

    @jax.jit
    def replay(index):
        entry = tape.read(index, stepper.layout, time_type)
        expected = tape.read(index + 1, stepper.layout, time_type).y
        return stepper.replay_step(entry, LoopContext()), expected

    assert tape.entry_count > 1
    for index in range(tape.entry_count - 1):
        jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-12), *replay(index))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("map", {"is_discrete"}),
        ("fixed", set()),
        ("adaptive", {"is_adaptive"}),
        ("events", {"is_adaptive", "locates_jumps"}),
        ("delay", {"has_history"}),
        ("stochastic", {"is_driven"}),
        ("stroboscopic", {"is_adaptive", "is_sampled"}),
    ],
)
def test_traits_identify_type_of_system(name, expected):
    stepper, _ = make_stepper(SYSTEMS[name])
    flags = "is_discrete is_adaptive is_sampled is_driven has_history locates_jumps".split()
    assert {flag for flag in flags if getattr(stepper.traits, flag)} == expected
    assert stepper.traits.variable_count == 1


def test_stroboscopic_stepper_inherits_description_of_flow():
    flow, _ = make_stepper(SYSTEMS["delay"])
    stepper, _ = make_stepper(lj.stroboscopic_map(SYSTEMS["delay"], 2.0))
    assert stepper.hints.cost == flow.hints.cost
    assert stepper.traits.has_history
    assert stepper.accuracy.max_exponent_gap == 2 * flow.accuracy.max_exponent_gap


def test_copy_of_stepper_recomputes_its_description():
    stepper, _ = make_stepper(DECAY)
    assert stepper.traits.is_monitored
    without_tangents = stepper.with_tangent_count(0)
    assert not without_tangents.traits.is_monitored
    assert without_tangents.hints.cost < stepper.hints.cost


@pytest.mark.parametrize("name", SYSTEMS)
def test_description_does_not_trace_linearity(name, monkeypatch):
    stepper, _ = make_stepper(SYSTEMS[name])
    is_linear = property(lambda program: pytest.fail("`is_linear` was evaluated"))
    monkeypatch.setattr(type(stepper.equations.program), "is_linear", is_linear)
    stepper = dataclasses.replace(stepper)
    assert stepper.traits.dimension > 0
    assert stepper.hints.cost > 0
