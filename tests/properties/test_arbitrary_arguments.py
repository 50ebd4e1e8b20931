"""Every public function either accepts an arbitrary argument or raises a clear error."""

import contextlib
import functools
import inspect
import warnings

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lyapjax as lj
from lyapjax import determinism, plot, surrogates
from lyapjax.cli import main
from lyapjax.cli.commands import spectrum as spectrum_command
from lyapjax.cli.commands import sweep as sweep_command
from lyapjax.engine.drivers.problem import Problem
from lyapjax.results.base import Result
from tests.support.assertions import call_unless_rejected
from tests.support.paths import STORED_DIRECTORY
from tests.support.systems import HENON

HUGE_INTEGERS = [10**15, 10**400]
EDGE_CASES = [
    *(None, True, 0, -1, 2.5, 1j, np.nan, np.inf, 1e300, 1e-300, *HUGE_INTEGERS),
    *("", "a", b"a", object(), int, lambda: 0, {}, {"a": 1}, {1}),
    *([], [1, 2], [[[1], [2, 3]]], [None], ["a"]),
    *(np.zeros(0), np.full(2, np.nan), np.ma.masked_array([0.1, 0.2], [0, 1]), jax.random.key(0)),
]
# Numbers are small, because a large one is valid and would start a long run.
VALUES = st.recursive(
    st.sampled_from(EDGE_CASES)
    | st.integers(-3, 3)
    | st.floats(-3, 0)
    | st.text("ab0[].\0é", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)
NETWORK = lj.systems.tanh_network(2)
DECAY = lj.Flow(lambda t, x, p: -x, x0=[1.0, 2.0])
GRID, STATES = {"a": [1.0, 1.4]}, np.random.default_rng(0).uniform(-1, 1, (60, 2))
DATA = surrogates.Dataset(STATES[:, None], STATES)


def get_first_variable(t, x, *_):
    return x[0]


def return_state(t, x, *_):
    return x


RUN_ARGUMENTS, SYSTEM_ARGUMENTS = (
    {"system": HENON, "duration": 10},
    {"function": return_state, "x0": [1.0, 2.0]},
)
ANALYSES = {
    **dict.fromkeys([lj.spectrum, lj.trajectory, lj.local_exponents, lj.vectors], RUN_ARGUMENTS),
    **dict.fromkeys([lj.fundamental_matrix, lj.ftle, lj.gali, lj.sali, lj.section], RUN_ARGUMENTS),
    lj.sweep: RUN_ARGUMENTS | {"grid": GRID},
    lj.bifurcation: RUN_ARGUMENTS | {"grid": GRID, "points": 3},
    lj.response: {"system": lj.systems.logistic(2.5), "parameters": "r", "duration": 100},
    surrogates.dataset: {"system": HENON, "examples": 10},
    determinism.exact_rollout: {"network": NETWORK, "steps": 3, "backend": "numpy"},
    determinism.infer: {"states": STATES},
    determinism.flax_rollouts: {"weights": [[[1]]], "bias": [[1]], "x0": [[1]], "steps": 3},
    determinism.blow_up: {"size": 2, "networks": 1, "steps": 3},
    determinism.compare: {"system": NETWORK, "steps": 3, "processes": 0},
}
SYSTEM_CONSTRUCTORS = {
    **dict.fromkeys([lj.Map, lj.Flow, lj.RandomMap], SYSTEM_ARGUMENTS),
    lj.HamiltonianFlow: SYSTEM_ARGUMENTS | {"function": get_first_variable},
    lj.DelayFlow: SYSTEM_ARGUMENTS | {"delay": 1.0, "dt": 0.1},
    lj.DrivenMap: SYSTEM_ARGUMENTS | {"inputs": STATES},
    lj.DrivenFlow: SYSTEM_ARGUMENTS | {"inputs": STATES, "spacing": 1.0},
    lj.StochasticFlow: SYSTEM_ARGUMENTS | {"dt": 0.1, "diffusion": return_state, "calculus": "ito"},
    lj.ResetFlow: SYSTEM_ARGUMENTS | {"guard": get_first_variable, "reset": return_state},
    lj.SwitchedFlow: SYSTEM_ARGUMENTS | {"guard": get_first_variable},
    lj.poincare_map: {"flow": DECAY, "surface": get_first_variable},
    lj.stroboscopic_map: {"flow": DECAY, "period": 1.0},
}
TREE = surrogates.load(STORED_DIRECTORY / "tree.npz")
INPUTS = np.zeros((2, *TREE.input_shape))
FIT_ARGUMENTS = {"model": surrogates.RegressionTree(2), "train": DATA, "valid": DATA}
FILE_ARGUMENTS, PREDICT_ARGUMENTS, NO_ARGUMENTS = {"path": "file.npz"}, {"inputs": INPUTS}, {}
OTHER_FUNCTIONS = {
    **dict.fromkeys([lj.load, surrogates.load, TREE.save], FILE_ARGUMENTS),
    lj.load(STORED_DIRECTORY / "results" / "sweep.npz").save: FILE_ARGUMENTS,
    **dict.fromkeys(
        [surrogates.MLP, surrogates.CNN, surrogates.LSTM, surrogates.Streaming], NO_ARGUMENTS
    ),
    **dict.fromkeys([TREE.predict, TREE.predict_interval, TREE.is_unfamiliar], PREDICT_ARGUMENTS),
    TREE.score: {"data": DATA},
    surrogates.Dataset: {"inputs": STATES, "targets": STATES},
    DATA.split: {},
    surrogates.fit: FIT_ARGUMENTS,
    surrogates.tune: FIT_ARGUMENTS | {"trials": 1},
    surrogates.tuned: {"model": surrogates.MLP, "system": "rossler"},
    surrogates.RegressionTree(2).fit: {"X": STATES, "y": STATES},
    surrogates.study: {"folder": "study", "preset": "none"},
}


class ValidationPassed(BaseException):
    """Raised where the computation would start, after all arguments are validated."""


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        warnings.simplefilter("ignore", DeprecationWarning)  # NumPy warns of some dtype names.
        yield


@pytest.fixture
def validation_only(monkeypatch):
    """Raise `ValidationPassed` wherever a computation would start."""

    def raise_validation_passed(*_, **__):
        raise ValidationPassed

    for target in (
        "divergence.compute_norm",
        "ensemble._run_in_batches",
        "comparison.repeats.start_subprocess_rollouts",
    ):
        monkeypatch.setattr(f"lyapjax.determinism.{target}", raise_validation_passed)
    monkeypatch.setattr("lyapjax.analysis.grid.driver.plan_batch", raise_validation_passed)
    monkeypatch.setattr(
        "lyapjax.surrogates.trees.regression_tree.build_sorted_lists", raise_validation_passed
    )
    monkeypatch.setattr(Problem, "init_orbit", raise_validation_passed)


def given_arbitrary_value(example_count):
    """Run a test on `EDGE_CASES` and on `example_count` values drawn from `VALUES`."""

    def decorate(test):
        test = settings(max_examples=example_count)(given(value=VALUES)(test))
        return functools.reduce(lambda test, value: example(value=value)(test), EDGE_CASES, test)

    return decorate


def call_with_each_argument(function, valid_arguments, value, postprocess=lambda result: result):
    """Pass `value` as each argument in turn, and yield the results of the accepted calls."""
    names = inspect.signature(function).parameters.keys() - {"parent", "name", "changes"}
    for name in sorted(names - ({"trials"} if value is HUGE_INTEGERS[0] else set())):
        with contextlib.suppress(ValidationPassed):
            call = functools.partial(function, **valid_arguments | {name: value})
            if (
                result := call_unless_rejected(lambda call=call: postprocess(call()), OSError)
            ) is not None:
                yield result


def get_qualified_name(function):
    return function.__qualname__


def test_every_public_function_is_covered():
    covered = {
        *ANALYSES,
        *SYSTEM_CONSTRUCTORS,
        *OTHER_FUNCTIONS,
        *(getattr(plot, name) for name in PLOT_ARGUMENT_FACTORIES),
    }
    for package in lj, surrogates, determinism, plot:
        for name in package.__all__:
            member = getattr(package, name)
            is_system_class = inspect.isclass(member) and issubclass(member, lj.System)
            if inspect.isfunction(member) or (
                is_system_class and package is lj and member is not lj.System
            ):
                assert member in covered


@pytest.mark.parametrize("function", ANALYSES | OTHER_FUNCTIONS, ids=get_qualified_name)
@given_arbitrary_value(15)
def test_function_accepts_or_rejects_any_argument(function, validation_only, value):
    list(call_with_each_argument(function, (ANALYSES | OTHER_FUNCTIONS)[function], value))


def mark_slow_if_step_is_calibrated(constructor):
    """Mark the systems that select their step size by trial runs as slow."""
    return pytest.param(
        constructor, marks=[pytest.mark.slow] * (constructor in (lj.DelayFlow, lj.StochasticFlow))
    )


@pytest.mark.parametrize(
    "constructor",
    [*map(mark_slow_if_step_is_calibrated, SYSTEM_CONSTRUCTORS)],
    ids=get_qualified_name,
)
@given_arbitrary_value(5)
def test_system_constructor_accepts_or_rejects_any_argument(constructor, validation_only, value):
    list(
        call_with_each_argument(
            constructor,
            SYSTEM_CONSTRUCTORS[constructor],
            value,
            lambda system: lj.trajectory(system, duration=2, interval=1),
        )
    )


@settings(max_examples=60)
@given(st.sampled_from(list(lj.systems.CATALOGUE.values())), VALUES)
@example(lj.systems.kuramoto_sivashinsky, None)
@example(lj.systems.henon_heiles, None)
@example(lj.systems.tanh_network, EDGE_CASES[-1])
def test_catalogue_factory_accepts_or_rejects_any_argument(factory, value):
    list(call_with_each_argument(factory, {}, value, repr))


@pytest.mark.slow
@pytest.mark.parametrize(
    "analysis",
    [analysis for analysis in ANALYSES if analysis is not lj.response],
    ids=get_qualified_name,
)
@given_arbitrary_value(1)
def test_accepted_arguments_give_results_without_nan(analysis, value):
    for result in call_with_each_argument(analysis, ANALYSES[analysis], value):
        if isinstance(result, Result) and np.all(result.ok):
            assert "nan" not in repr(result)
        if np.all(getattr(result, "ok", True)):
            arrays = [x for x in jax.tree.leaves(result) if isinstance(x, np.ndarray)]
            assert not any(np.isnan(array).any() for array in arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_class", [surrogates.RegressionTree, surrogates.BoostedTrees], ids=get_qualified_name
)
@given_arbitrary_value(1)
def test_accepted_tree_settings_give_finite_predictions(model_class, value):
    valid_arguments = {"max_depth": 2}
    for predictions in call_with_each_argument(
        model_class, valid_arguments, value, lambda x: x.fit(STATES, STATES[:, 0]).predict(STATES)
    ):
        assert np.isfinite(predictions).all()


def make_loader(name):
    return lambda: [lj.load(STORED_DIRECTORY / "results" / f"{name}.npz")]


def make_vectors_arguments():
    columns = np.stack([STATES, STATES[::-1]], axis=-1)
    return [lj.Vectors(np.int32(0), np.arange(60), STATES, columns, STATES, np.zeros(2), "forward")]


@functools.cache
def make_report_arguments():
    return [determinism.compare(NETWORK, steps=3, processes=0)]


PLOT_ARGUMENT_FACTORIES = {
    **{name: make_loader(name) for name in "spectrum sweep bifurcation ftle gali section".split()},
    "convergence": make_loader("spectrum"),
    "sali": make_loader("gali"),
    "attractor": lambda: [lj.LocalExponents(np.int32(0), np.arange(60), STATES, STATES)],
    **dict.fromkeys(["angles", "vectors"], make_vectors_arguments),
    **dict.fromkeys(["rollouts", "error_growth"], make_report_arguments),
    **dict.fromkeys(
        ["predictions", "quantiles"],
        lambda: [TREE, surrogates.Dataset(INPUTS, STATES[:2], lags=TREE.lags)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLOT_ARGUMENT_FACTORIES)
@given_arbitrary_value(5)
def test_plot_accepts_or_rejects_any_argument(name, value):
    plot_function = getattr(plot, name)
    valid_arguments = (
        inspect.signature(plot_function).bind(*PLOT_ARGUMENT_FACTORIES[name]()).arguments
    )
    results = list(call_with_each_argument(plot_function, valid_arguments, value))
    plt.close("all")
    assert results or value is not None


@given(st.sampled_from([0, 1, 2]), st.sampled_from([lj.load, surrogates.load]))
def test_integer_path_is_not_used_as_file_descriptor(descriptor, load):
    with pytest.raises(TypeError, match="must be a path"):
        load(descriptor)


@pytest.mark.parametrize(
    "call",
    [
        lambda masked: lj.spectrum(HENON, masked[3]),
        lambda masked: lj.local_exponents(HENON, along=masked),
        lambda masked: lj.sweep(HENON, {"a": masked[:, 0]}),
        lambda masked: lj.spectrum(lj.Map(lambda t, x, p: p[3] * x, masked, [1, 1])),
        lambda masked: lj.DrivenMap(return_state, x0=1, inputs=masked),
        lambda masked: surrogates.Dataset(masked, STATES),
        lambda masked: surrogates.RegressionTree().fit(masked, STATES),
        determinism.infer,
        lambda masked: determinism.compare(NETWORK, reference=masked),
    ],
)
def test_masked_entries_are_rejected_as_nan(call):
    with pytest.raises(ValueError, match="NaN"):
        call(np.ma.masked_equal(STATES, STATES[3, 0]))


@pytest.mark.slow
def test_complex_diffusion_keeps_imaginary_part():
    system = lj.StochasticFlow(return_state, x0=0j, dt=0.1, diffusion=lambda *_: 1j, calculus="ito")
    final_state = lj.trajectory(system, duration=1).states[-1]
    assert final_state.real == 0 != final_state.imag


ARGUMENT_VALUES = st.sampled_from(
    [
        *"0 -1 2.5 nan inf 1e300 1/0 a ² , 1, 1,2 [ [] [[1],[2,3]] [null] [true] [{}]".split(),
        *"1:2 1:2:0 1:2:3 nan:1:3 inf:1:3:log 1e308:-1e308:3 a/b ~nobody0/a a.py:b".split(),
        *("", "9" * 400, "9" * 400 + ":1:3", "[" * 3000),
    ]
)
OPTIONS = "a= size= x0[0]= x0= --x0= --duration= --tolerance= --k= --seed= --dt= --solver="
OPTIONS += " --checkpoint= --save= --plot="


@settings(max_examples=200)
@given(
    st.sampled_from(["spectrum henon", "spectrum lorenz96", "sweep henon b=0,1", "spectrum"]),
    st.lists(
        st.tuples(st.sampled_from(["", *OPTIONS.split()]), ARGUMENT_VALUES).map("".join), max_size=2
    ),
)
def test_command_accepts_or_rejects_any_arguments(validation_only, monkeypatch, command, arguments):
    """`main` converts every error to a message, so the check wraps each command's `run`."""
    for module in spectrum_command, sweep_command:
        run = getattr(module.run, "__wrapped__", module.run)
        monkeypatch.setattr(module, "run", wrap_command(run))
    with contextlib.suppress(ValidationPassed, SystemExit):
        assert main([*command.split(), *arguments]) == 0


def wrap_command(run):
    return functools.wraps(run)(
        lambda arguments: call_unless_rejected(lambda: run(arguments), OSError)
    )
