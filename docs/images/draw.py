"""Redraw the manual's figures.

python docs/images/draw.py [NAME ...]    # by default, all of them
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np

import lyapjax as lj

IMAGE_DIRECTORY = Path(__file__).parent
FIGURES = {}
LORENZ = lj.systems.lorenz63()
FIXED_STEP_LORENZ = LORENZ.replace(dt=0.01)
HENON_HEILES = lj.systems.henon_heiles()
SECTION_Y_VALUES = np.linspace(-0.45, 0.7, 200)


class FigureSpec(NamedTuple):
    draw: Callable[..., None]
    size_inches: tuple[float, float]
    panel_count: int


def register_figure(width=10, height=3.6, panel_count=2):
    """Register `draw_NAME`, which takes one axes per panel, as the source of NAME.png."""

    def register(draw):
        FIGURES[draw.__name__.removeprefix("draw_")] = FigureSpec(
            draw, (width, height), panel_count
        )

    return register


@register_figure()
def draw_lorenz(left, right):
    local = lj.local_exponents(FIXED_STEP_LORENZ, duration=1500, interval=0.02)
    lj.plot.attractor(local, left, variables=(0, 2))
    lj.plot.convergence(lj.spectrum(LORENZ), right, exponents=0)


@register_figure(10, 3.2, panel_count=1)
def draw_scan(ax):
    lj.plot.sweep(lj.sweep(LORENZ, {"rho": np.linspace(5, 180, 700)}, duration=200), ax)


@register_figure(11, 3.4, panel_count=3)
def draw_choosing(duration_ax, step_ax, precision_ax):
    def plot_errors(ax, x, results, reference, i):
        ax.loglog(x, [2 * result.error[i] for result in results], label="two standard errors")
        distances = [abs(result.exponents[i] - reference) for result in results]
        ax.plot(x, distances, "oC0", label="distance from the reference")

    first_exponent, _, last_exponent = lj.systems.REFERENCES["lorenz63"].exponents
    durations = np.geomspace(30, 1e5, 15)
    results = [lj.spectrum(LORENZ, duration=duration) for duration in durations]
    plot_errors(duration_ax, durations, results, first_exponent, 0)
    duration_ax.set(xlabel="duration", title=r"$\lambda_1$ by duration")
    duration_ax.legend(fontsize="small", loc="lower left")

    steps = [0.0025, 0.005, 0.01, 0.014, 0.02, 0.028, 0.04]
    results = [lj.spectrum(LORENZ.replace(dt=dt), duration=1e5) for dt in steps]
    plot_errors(step_ax, steps, results, last_exponent, 2)
    step_ax.set(xlabel="dt", title=r"$\lambda_3$ by step, over 100,000")
    step_ax.minorticks_off()
    step_ax.set_xticks([0.0025, 0.005, 0.01, 0.02, 0.04], "0.0025 0.005 0.01 0.02 0.04".split())

    for index, dtype in enumerate(("float64", "float32")):
        results = [lj.spectrum(LORENZ, [x, 1, 20], duration=1e4, dtype=dtype) for x in range(1, 13)]
        values, errors = np.array([(result.exponents[0], result.error[0]) for result in results]).T
        precision_ax.errorbar(index + np.linspace(-0.35, 0.35, 12), values, 2 * errors, fmt="o")
    precision_ax.axhline(first_exponent, color="0.4", lw=0.8)
    precision_ax.set_xticks([0, 1], ["float64", "float32"])
    precision_ax.set_title(r"$\lambda_1$ by precision, over 10,000")


@register_figure()
def draw_systems(left, right):
    orbit = lj.trajectory(LORENZ, duration=60, interval=0.005, transient=10)
    left.plot(orbit.states[:, 0], orbit.states[:, 2], lw=0.4)
    left.set(xlabel="$x_0$", ylabel="$x_2$", title="A flow: Lorenz")
    x = lj.trajectory(lj.Map(lambda t, x, r: r * x * (1 - x), 4.0, 0.3), duration=60).states
    vertices, x_grid = np.repeat(x, 2), np.linspace(0, 1, 200)
    right.plot(vertices[:-1], vertices[1:], lw=0.5)
    right.plot(x_grid, 4 * x_grid * (1 - x_grid), x_grid, x_grid, color="0.3", lw=1)
    right.set(xlabel="$x$", ylabel="next $x$", title="A map: logistic")


@register_figure(11, 2.6, panel_count=4)
def draw_system_types(*panels):
    panel_settings = {
        "echo_state_network": (60, 1, 20),
        "noisy_double_well": (150, 0.1, 0),
        "mackey_glass": (600, 0.5, 500),
        "izhikevich": (100, 0.02, 100),
    }
    for ax, name in zip(panels, panel_settings, strict=True):
        duration, interval, transient = panel_settings[name]
        system = lj.systems.CATALOGUE[name]()
        orbit = lj.trajectory(system, duration=duration, interval=interval, transient=transient)
        result = lj.spectrum(system, k=1)
        ax.plot(orbit.times, orbit.states[:, 0], lw=0.8)
        label = rf"$\lambda_1$ = {result.exponents[0]:.2g}, {result.verdict}"
        ax.set_title(f"{type(system).__name__}: {name}\n{label}", fontsize="medium")
        ax.set_xlabel("$t$")


@register_figure()
def draw_spectrum(left, right):
    result = lj.spectrum(lj.systems.lorenz96(), duration=1000)
    lj.plot.spectrum(result, left)
    lj.plot.convergence(result, right)


@register_figure()
def draw_local(left, right):
    result = lj.local_exponents(FIXED_STEP_LORENZ, duration=8, interval=0.02)
    left.plot(result.times, result.exponents, label=[rf"$\lambda_{i}$" for i in (1, 2, 3)])
    left.set(xlabel="$t$", ylabel="local exponent", title="Lorenz")
    left.legend(ncols=3, fontsize="small", loc="lower right")
    lj.plot.attractor(lj.local_exponents(lj.systems.henon(), duration=20_000), right)
    right.set_title("Hénon")


@register_figure(11, 4.4)
def draw_sweep(left, right):
    grid = {"a": np.linspace(0, 2, 500), "b": np.linspace(-0.5, 0.5, 500)}
    result = lj.sweep(lj.systems.henon(), grid, duration=4000)
    lj.plot.sweep(result, left)
    lj.plot.sweep(result, right, show="verdict")


@register_figure()
def draw_vectors(left, right):
    lj.plot.vectors(lj.vectors(lj.systems.lorenz96(), duration=30, interval=0.05, k=1), left)
    lj.plot.angles(lj.vectors(LORENZ, duration=2000, interval=0.02), right, second=[1, 2])


@register_figure()
def draw_derivatives(left, right):
    def compute_running_means(rho):
        system = FIXED_STEP_LORENZ.replace(rho=rho)
        local_result = lj.local_exponents(system, x0, duration=30, interval=0.25, transient=0, k=1)
        return local_result.exponents[:, 0].cumsum() / np.arange(1, 121)

    x0 = lj.trajectory(FIXED_STEP_LORENZ, duration=50).states[-1]
    result = lj.response(LORENZ, "rho")
    with jax.enable_x64(True):
        slopes = np.asarray(jax.jit(jax.jacfwd(compute_running_means))(28.0))
    left.semilogy(0.25 * np.arange(1, 121), np.abs(slopes), label="exact, of the finite run")
    left.axhline(result.value[0], color="C1", label="response")
    left.set(xlabel="duration", ylabel=r"$|d\lambda_1 / d\rho|$")
    left.legend()

    rhos = np.linspace(25.5, 30.5, 21)
    sweep_result = lj.sweep(FIXED_STEP_LORENZ, {"rho": rhos}, duration=30_000, k=1)
    right.errorbar(
        rhos, sweep_result.exponents[:, 0], 2 * sweep_result.error[:, 0], fmt=".", label="sweep"
    )
    right.plot(rhos, result.exponents[0] + result.value[0] * (rhos - 28), label="response at 28")
    right.set(xlabel=r"$\rho$", ylabel=r"$\lambda_1$")
    right.legend()


@register_figure()
def draw_surrogates(left, right):
    dataset = lj.surrogates.dataset(FIXED_STEP_LORENZ, examples=30_000, interval=0.04)
    train, valid, test = dataset.split()
    for ax, model in (left, lj.surrogates.MLP()), (right, lj.surrogates.Streaming()):
        lj.plot.predictions(lj.surrogates.fit(model, train, valid), test, ax)
        ax.set_title(f"{type(model).__name__}: {ax.get_title()}".strip(": "))


@register_figure(11, 2.8)
def draw_ftle(left, right):
    grid = {"x0[0]": np.linspace(0, 2, 1000), "x0[1]": np.linspace(0, 1, 500)}
    for ax, backward in (left, False), (right, True):
        field = lj.ftle(lj.systems.double_gyre(), grid=grid, duration=15, backward=backward)
        lj.plot.ftle(field, ax)


def compute_section_states(y, v):
    """Return the Hénon-Heiles states (0, y, u, v) of energy 1/8, for the (y, v) that allow one."""
    momentum_squared = 1 / 4 - v**2 - y**2 + 2 * y**3 / 3
    return np.stack([0 * y, y, np.sqrt(np.abs(momentum_squared)), v], axis=-1)[momentum_squared > 0]


@register_figure(10, 3.8)
def draw_gali(left, right):
    y, v = np.meshgrid(SECTION_Y_VALUES, np.linspace(-0.5, 0.5, 200))
    grid = {"x0": compute_section_states(y, v)}
    lj.plot.gali(lj.gali(lj.systems.henon_heiles(0.01), duration=1e4, k=4), left)
    lj.plot.sali(lj.sali(HENON_HEILES, grid=grid, duration=1000), right)


@register_figure(10, 4.2)
def draw_section(left, right):
    y, v = np.tile(SECTION_Y_VALUES[::8], 2), np.repeat([0, 0.2], 25)
    grid = {"x0": compute_section_states(y, v)}
    lj.plot.section(lj.section(HENON_HEILES, surface=lambda t, x, p: x[0], grid=grid), left)
    lj.plot.section(lj.section(lj.systems.duffing(), period=2 * np.pi, duration=40_000), right)


@register_figure(11, 4.4)
def draw_bifurcation(left, right):
    logistic = lj.bifurcation(lj.systems.logistic(), {"r": np.linspace(2.8, 4, 1500)})
    lj.plot.bifurcation(logistic, left)
    lj.plot.bifurcation(lj.bifurcation(lj.systems.rossler(), {"c": np.linspace(2, 8, 800)}), right)


if __name__ == "__main__":
    for name in sys.argv[1:] or FIGURES:
        spec = FIGURES[name]
        figure, axes = plt.subplots(
            1, spec.panel_count, figsize=spec.size_inches, layout="constrained"
        )
        spec.draw(*np.atleast_1d(axes))
        figure.savefig(IMAGE_DIRECTORY / f"{name}.png", dpi=90)
        plt.close(figure)
