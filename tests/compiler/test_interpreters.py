"""The scalarizer and the NumPy interpreter, compared with JAX."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core.primitives import add_jaxvals_p

import lyapjax as lj
from lyapjax.compiler import interpreter, scalarizer
from lyapjax.compiler.numpy_primitives import SHAPE_PRIMITIVES
from lyapjax.compiler.polynomials import LANE_REPLACEMENTS
from lyapjax.determinism import numpy_evaluator
from lyapjax.equations.state_structure import StateStructure
from lyapjax.equations.tracing import trace_equations
from tests.support.systems import make_map

FLOATS = ["float64", "float32"]
HALF_FLOATS = ["float16", "bfloat16"]
COMPLEX = ["complex128"]
SIGNED = ["int8", "int32", "int64"]
INTEGERS = [*SIGNED, "uint8", "uint32"]
REALS = FLOATS + HALF_FLOATS + INTEGERS
NUMBERS = REALS + COMPLEX
INEXACT = FLOATS + COMPLEX
BITWISE_TYPES = [*INTEGERS, "bool"]
ALL_TYPES = [*NUMBERS, "bool"]
SPECIAL_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 300.0, -300.0, np.inf, -np.inf, np.nan]

UNARY_TYPES = (
    dict.fromkeys("cos cosh exp exp2 expm1 sin sinh tan tanh logistic".split(), INEXACT)
    | dict.fromkeys("log log1p sqrt rsqrt".split(), INEXACT)
    | dict.fromkeys("acos acosh asin asinh atan atanh cbrt erf erfc".split(), FLOATS)
    | dict.fromkeys("ceil floor is_finite round".split(), FLOATS + HALF_FLOATS)
    | dict.fromkeys("conj imag real".split(), COMPLEX)
    | {"abs": FLOATS + HALF_FLOATS + SIGNED + COMPLEX, "bitwise_not": BITWISE_TYPES}
    | dict.fromkeys("neg sign square".split(), NUMBERS)
)
BINARY_TYPES = (
    dict.fromkeys("add div mul sub".split(), NUMBERS)
    | dict.fromkeys("ge gt le lt max min".split(), (*REALS, "bool"))
    | dict.fromkeys("bitwise_and bitwise_or bitwise_xor".split(), BITWISE_TYPES)
    | {"eq": ALL_TYPES, "ne": ALL_TYPES}
    | dict.fromkeys(["atan2", "complex", "pow"], FLOATS)
    | {"rem": REALS}
)


class ProgramGenerator:
    """Generator of operations whose operands are new arguments or transposes of operands."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.arguments = []

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def draw_shape(self, min_rank=1):
        return tuple(map(int, self.rng.permutation([3, 2, 1][: self.rng.integers(min_rank, 4)])))

    def draw_permutation(self, rank):
        return tuple(map(int, self.rng.permutation(rank)))

    def draw_values(self, shape, dtype, has_special_values):
        dtype = jnp.dtype(dtype)
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            options = [0, 0, 1, 2, 7, limits.max, limits.min, -1 if limits.min else 3]
            return self.rng.choice(np.array(options, dtype), shape)
        values = self.rng.normal(size=shape)
        if dtype.kind == "c":
            values = values + 1j * self.rng.normal(size=shape)
        elif has_special_values:
            is_special = self.rng.random(shape) < 0.4
            values = np.where(is_special, self.rng.choice(SPECIAL_FLOATS, shape), values)
        return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)

    def add_argument(self, value):
        self.arguments.append(value)
        return operator.itemgetter(len(self.arguments) - 1)

    def draw_operand(self, shape, dtype, has_special_values=True):
        """Return a function of the arguments, which may pass through a nested `jit`."""
        if shape and self.rng.random() < 0.3:
            source = self.draw_operand(shape[::-1], dtype, has_special_values)
            return self.apply(self.choose([jnp.transpose, jax.jit(lambda x: x.T)]), source)
        value = self.draw_values(shape, dtype, has_special_values)
        return (
            (lambda _: value) if not shape and self.rng.random() < 0.5 else self.add_argument(value)
        )

    def apply(self, function, *operands, **parameters):
        return lambda arguments: function(*(x(arguments) for x in operands), **parameters)

    def draw_elementwise_operations(self):
        for name, types in UNARY_TYPES.items():
            operand = self.draw_operand((3,), self.choose(types))
            yield self.apply(getattr(lax, name), operand)
        for name, types in BINARY_TYPES.items():
            shape, dtype = self.choose([(4,), (2, 2)]), self.choose(types)
            other_shape = self.choose([shape, (), (1, *shape[1:])])
            operands = [self.draw_operand(each, dtype) for each in (shape, other_shape)]
            yield self.apply(getattr(lax, name), *operands[:: self.choose([1, -1])])
        for function in (lax.div, lax.rem):
            dtype = self.choose(INTEGERS)
            yield self.apply(function, *(self.draw_operand((8,), dtype) for _ in range(2)))
        for source, target in [(FLOATS, INTEGERS), *[(ALL_TYPES, ALL_TYPES)] * 3]:
            operand = self.draw_operand((8,), self.choose(source))
            yield self.apply(lax.convert_element_type, operand, new_dtype=self.choose(target))
        shape, dtype = (3,), self.choose(FLOATS)
        x, y, z = (self.draw_operand(shape, dtype) for _ in range(3))
        yield self.apply(lax.clamp, self.draw_operand((), dtype), x, y)
        yield self.apply(lax.select_n, self.draw_operand(self.choose([shape, ()]), "bool"), x, y)
        case_index = self.add_argument(self.rng.integers(3, size=shape, dtype=np.int32))
        yield self.apply(lax.select_n, case_index, x, y, z)
        yield self.apply(lax.round, x, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)
        yield self.apply(lax.integer_pow, x, y=self.choose([-3, -1, 0, 2, 5]))
        yield self.apply(lax.integer_pow, self.draw_operand(shape, self.choose(INTEGERS)), y=200)
        yield self.apply(lax.pow, x, self.add_argument(np.int32(self.choose([-2, 0, 3]))))
        yield self.apply(add_jaxvals_p.bind, x, y)
        yield self.apply(lax.copy_p.bind, x)
        yield self.apply(lax.stop_gradient, x)

    def draw_rearrangements(self):
        shape, dtype = self.draw_shape(min_rank=2), self.choose(ALL_TYPES)
        rank, axis = len(shape), int(self.rng.integers(len(shape)))
        x, y = (self.draw_operand(shape, dtype) for _ in range(2))
        dimensions = self.draw_permutation(rank + 1)[:rank]
        sizes = dict(zip(dimensions, shape, strict=True))
        target = tuple(sizes.get(i, 2) for i in range(rank + 1))
        yield self.apply(lax.broadcast_in_dim, x, shape=target, broadcast_dimensions=dimensions)
        yield self.apply(lambda *xs: lax.concatenate(xs, axis), x, y)
        yield self.apply(lambda *xs: jnp.stack(xs, axis), x, y)
        yield self.apply(lambda x: jnp.unstack(x, axis=axis), x)
        order = self.choose([None, self.draw_permutation(rank)])
        yield self.apply(lax.reshape, x, new_sizes=(int(np.prod(shape)),), dimensions=order)
        yield self.apply(lax.rev, x, dimensions=self.draw_permutation(rank)[:2])
        yield self.apply(lax.transpose, x, permutation=self.draw_permutation(rank))
        vector, start = self.draw_operand((7,), dtype), self.choose([0, 2, 6])
        strides = self.choose([None, (3,)])
        yield self.apply(lambda x: lax.slice(x, [start], [7], strides), vector)
        for sizes in (self.choose([(2, 5), (3, 1, 3)]), (0, 7)):
            yield self.apply(lax.split, vector, sizes=sizes)
        yield self.apply(lax.squeeze, self.draw_operand((1, 3, 1), dtype), dimensions=(2, 0))

    def draw_sums(self):
        shape = self.draw_shape()
        operand = self.draw_operand(shape, self.choose(NUMBERS), has_special_values=False)
        axes = self.draw_permutation(len(shape))[: self.rng.integers(len(shape) + 1)]
        yield self.apply(lax.reduce_sum, operand, axes=axes)
        products = [
            ((2, 3), (3,), (((1,), (0,)), ((), ()))),
            ((3, 2), (2, 3), (((1, 0), (0, 1)), ((), ()))),
            ((3, 2, 2), (2, 3), (((0,), (1,)), ((), ()))),
            ((2,), (3,), (((), ()), ((), ()))),
            ((2, 3, 2), (3, 2, 3), (((1,), (2,)), ((2,), (1,)))),
        ]
        widenings = [("int8", "int32"), ("float32", "float64"), ("float16", "float32")]
        same_types = [(self.choose(types), None) for types in (FLOATS, ALL_TYPES, ALL_TYPES)]
        for dtype, preferred in [*same_types, self.choose(widenings)]:
            *shapes, numbers = self.choose(products)
            operands = (self.draw_operand(x, dtype, has_special_values=False) for x in shapes)
            yield self.apply(
                lax.dot_general,
                *operands,
                dimension_numbers=numbers,
                preferred_element_type=preferred,
            )

    def draw_scatters(self):
        def apply_square(x, start, update, numbers, **options):
            return lax.scatter_apply(x, start, jnp.square, numbers, update_shape=update.shape)

        for function in [lax.scatter, lax.scatter_add] * 3 + [apply_square]:
            dtype, window = self.choose(NUMBERS), self.choose([(), (1,), (2,), (4,)])
            numbers = lax.ScatterDimensionNumbers((0,) * len(window), () if window else (0,), (0,))
            start = self.rng.integers(-2, 6, 1).astype(self.choose(["int32", "int8", "uint8"]))
            yield self.apply(
                lambda *xs, f=function, n=numbers, **options: f(*xs, n, **options),
                self.draw_operand((4,), dtype),
                self.add_argument(start),
                self.draw_operand(window, dtype),
                mode=self.choose(["drop", "drop", "drop", "clip"]),
                unique_indices=self.choose([True, True, False]),
            )

    def generate(self):
        """Return a jaxpr and its arguments."""
        operations = [
            *self.draw_elementwise_operations(),
            *self.draw_rearrangements(),
            *self.draw_sums(),
            *self.draw_scatters(),
        ]
        trace_all = jax.make_jaxpr(lambda arguments: [each(arguments) for each in operations])
        return trace_all(self.arguments), self.arguments


def run_scalarized(jaxpr, arguments, covered, replacements):
    def apply_operation(eqn, inputs):
        if scalarizer.can_scalarize(eqn):
            covered.add(eqn.primitive.name)
        return interpreter._evaluate_eqn(eqn, inputs, replacements=replacements, scalarize=True)

    results = interpreter.interpret_jaxpr(
        jaxpr, jaxpr.consts, arguments, apply_operation, {"jit": "jaxpr"}
    )
    return list(map(scalarizer.to_array, results))


def run_in_numpy(jaxpr, arguments, covered):
    identity = trace_equations(
        lambda t, x, p: x, None, StateStructure.from_state(np.ones(1)), np.dtype(float), int
    )
    backend = numpy_evaluator.NumpyEvaluator(identity)

    def apply_operation(eqn, inputs):
        if backend._is_supported(eqn):
            covered.add(eqn.primitive.name)
        return backend.fold_constants(eqn, inputs)

    return interpreter.interpret_jaxpr(
        jaxpr, jaxpr.consts, arguments, apply_operation, {"jit": "jaxpr"}
    )


def assert_results_match(jaxpr, actual_results, expected_results):
    producers = {id(atom): eqn for eqn in jaxpr.eqns for atom in eqn.outvars}
    for atom, actual, expected in zip(
        jaxpr.jaxpr.outvars, actual_results, expected_results, strict=True
    ):
        actual, expected, label = (
            np.asarray(actual),
            np.asarray(expected),
            str(producers.get(id(atom))),
        )
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
        if not jnp.issubdtype(expected.dtype, jnp.inexact):
            np.testing.assert_array_equal(actual, expected, label)
            continue
        tolerance = min(256 * float(jnp.finfo(expected.dtype).eps), 0.03)
        wide_type = complex if expected.dtype.kind == "c" else float
        np.testing.assert_allclose(
            actual.astype(wide_type),
            expected.astype(wide_type),
            tolerance,
            tolerance / 8,
            err_msg=label,
        )


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 4))]
)
def test_interpreters_match_jax_on_every_accepted_primitive(seed, x64):
    jaxpr, arguments = ProgramGenerator(seed).generate()
    compile_quickly = functools.partial(
        jax.jit, compiler_options={"xla_backend_optimization_level": 0}
    )
    expected = compile_quickly(jax.extend.core.jaxpr_as_fun(jaxpr))(*arguments)
    scalarized, interpreted = set(), set()
    assert_results_match(jaxpr, run_in_numpy(jaxpr, arguments, interpreted), expected)
    replacements = LANE_REPLACEMENTS if seed % 2 else {}
    actual = compile_quickly(lambda xs: run_scalarized(jaxpr, xs, scalarized, replacements))(
        arguments
    )
    assert_results_match(jaxpr, actual, expected)
    if seed == 0:
        accepted = {
            *scalarizer.ELEMENTWISE_PRIMITIVES,
            *SHAPE_PRIMITIVES,
            *scalarizer.SCATTER_PRIMITIVES,
        }
        assert scalarized == accepted | {"dot_general", "reduce_sum"}
        assert interpreted == numpy_evaluator._NUMPY_RULES.keys()


def test_scatter_apply_is_not_treated_as_assignment():
    system = make_map(lambda x: (2.5 * x).at[0].apply(jnp.sin), [0.1, 0.2])
    np.testing.assert_allclose(lj.trajectory(system, duration=1).states[1], [np.sin(0.25), 0.5])


@pytest.mark.slow
def test_prng_setting_inside_function_is_preserved():
    def draw_noise(t, x, params):
        with jax.threefry_partitionable(False):
            return x + jax.random.uniform(jax.random.key(0), (2,), np.float32)

    start = np.zeros(2, np.float32)
    equations = trace_equations(
        draw_noise, None, StateStructure.from_state(start), start.dtype, int
    )
    np.testing.assert_array_equal(equations(0, start), draw_noise(0, start, None))


@pytest.mark.parametrize(
    "update",
    [
        lambda x: jnp.sort(x) / 2,
        lambda x: x.at[jnp.array([1, 0])].set(x / 2),
        lambda x: jnp.fft.ifft(jnp.fft.fft(x)).real / 2,
        lambda x: jnp.linalg.solve(2 * jnp.eye(2), x),
        lambda x: jax.nn.relu(x + 9) / 2,
        lambda x: jax.lax.cond(x[0] > -9, lambda: x / 2, lambda: x),
    ],
    ids=["sort", "scatter", "fft", "solve", "custom derivative", "cond"],
)
def test_function_may_use_any_jax_operation(update):
    result = lj.spectrum(make_map(update, [1.0, 2.0]), duration=20, transient=0)
    np.testing.assert_allclose(result.exponents, np.log(0.5), rtol=1e-12)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: jnp.roll(x, 1) * x[::-1] + x[::2].sum(),
        lambda x: np.arange(9.0).reshape(3, 3).T @ jnp.tanh(x) + x @ x,
        lambda x: jnp.sin(x[None] - 2 * x[:, None]).mean(axis=0) + jnp.outer(x, x).T[1],
        lambda x: jnp.einsum(
            "ijk,kj->i", np.arange(18.0).reshape(3, 2, 3), jnp.stack([x, x**2], 1)
        ),
        lambda x: jnp.concatenate(jnp.split(jnp.where(x > 0.3, x, -(x**3)), [1])[::-1]),
        lambda x: jnp.tile(x, 20).reshape(3, 20).sum(axis=1) + jnp.cumsum(x) + jax.nn.relu(x),
    ],
)
def test_scalarized_array_operations_preserve_values_and_jacobian(update, x64):
    x0 = jnp.array([0.2, 0.5, -0.7])
    system = make_map(update, x0)
    np.testing.assert_allclose(lj.trajectory(system, duration=1).states[1], update(x0), rtol=1e-13)
    matrix = lj.fundamental_matrix(system, duration=1)
    np.testing.assert_allclose(matrix, jax.jacfwd(update)(x0), atol=1e-13)
