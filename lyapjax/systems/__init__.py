"""A catalogue of standard systems. Each function returns a system whose `params` is a dict.

Example:
    >>> import lyapjax as lj
    >>> lj.systems.CATALOGUE["henon"](b=0.2).params
    {'a': 1.4, 'b': 0.2}
    >>> lj.systems.REFERENCES["henon"].exponents
    (0.41922, -1.62319)
"""

from collections.abc import Callable

from lyapjax.dynamics.system import System
from lyapjax.systems.advection import abc_flow, double_gyre
from lyapjax.systems.delay import ikeda_delay, linear_delay, mackey_glass, two_delay_mackey_glass
from lyapjax.systems.flows import (
    chen,
    chua,
    hindmarsh_rose,
    hyperchaotic_lorenz,
    hyperchaotic_rossler,
    lorenz63,
    lorenz84,
    rossler,
    sprott_jerk,
    thomas,
)
from lyapjax.systems.hamiltonian import double_pendulum, fermi_pasta_ulam, henon_heiles
from lyapjax.systems.high_dimensional import kuramoto_sivashinsky, lorenz96, tanh_network
from lyapjax.systems.hybrid import (
    impact_oscillator,
    izhikevich,
    leaky_integrate_and_fire,
    switched_scroll,
)
from lyapjax.systems.maps import (
    arnold_cat,
    folded_towel,
    henon,
    ikeda,
    logistic,
    lozi,
    standard_map,
    tent,
)
from lyapjax.systems.oscillators import (
    brusselator,
    duffing,
    fitzhugh_nagumo,
    forced_pendulum,
    oregonator,
    stiff_van_der_pol,
    van_der_pol,
)
from lyapjax.systems.references import REFERENCES, Reference
from lyapjax.systems.reservoirs import echo_state_network, rate_network
from lyapjax.systems.return_maps import duffing_stroboscopic, lorenz_section
from lyapjax.systems.stochastic import (
    geometric_brownian,
    noisy_double_well,
    noisy_hopf,
    random_fibonacci,
    random_logistic,
)

__all__ = [
    "CATALOGUE",
    "GROUPS",
    "REFERENCES",
    "Reference",
    "abc_flow",
    "arnold_cat",
    "brusselator",
    "chen",
    "chua",
    "double_gyre",
    "double_pendulum",
    "duffing",
    "duffing_stroboscopic",
    "echo_state_network",
    "fermi_pasta_ulam",
    "fitzhugh_nagumo",
    "folded_towel",
    "forced_pendulum",
    "geometric_brownian",
    "henon",
    "henon_heiles",
    "hindmarsh_rose",
    "hyperchaotic_lorenz",
    "hyperchaotic_rossler",
    "ikeda",
    "ikeda_delay",
    "impact_oscillator",
    "izhikevich",
    "kuramoto_sivashinsky",
    "leaky_integrate_and_fire",
    "linear_delay",
    "logistic",
    "lorenz63",
    "lorenz84",
    "lorenz96",
    "lorenz_section",
    "lozi",
    "mackey_glass",
    "noisy_double_well",
    "noisy_hopf",
    "oregonator",
    "random_fibonacci",
    "random_logistic",
    "rate_network",
    "rossler",
    "sprott_jerk",
    "standard_map",
    "stiff_van_der_pol",
    "switched_scroll",
    "tanh_network",
    "tent",
    "thomas",
    "two_delay_mackey_glass",
    "van_der_pol",
]

GROUPS: dict[str, tuple[Callable[..., System], ...]] = {
    "Strange attractors": (
        lorenz63,
        rossler,
        chen,
        chua,
        thomas,
        lorenz84,
        sprott_jerk,
        hindmarsh_rose,
        hyperchaotic_rossler,
        hyperchaotic_lorenz,
    ),
    "Oscillators, forced and stiff": (
        duffing,
        forced_pendulum,
        van_der_pol,
        brusselator,
        fitzhugh_nagumo,
        stiff_van_der_pol,
        oregonator,
    ),
    "Maps, and maps of flows": (
        henon,
        logistic,
        standard_map,
        tent,
        lozi,
        ikeda,
        arnold_cat,
        folded_towel,
        duffing_stroboscopic,
        lorenz_section,
    ),
    "Hamiltonian flows and tracers": (
        henon_heiles,
        double_pendulum,
        fermi_pasta_ulam,
        double_gyre,
        abc_flow,
    ),
    "Large systems and networks": (
        lorenz96,
        kuramoto_sivashinsky,
        tanh_network,
        echo_state_network,
        rate_network,
    ),
    "Delay equations": (mackey_glass, two_delay_mackey_glass, ikeda_delay, linear_delay),
    "Stochastic flows and random maps": (
        geometric_brownian,
        noisy_double_well,
        noisy_hopf,
        random_fibonacci,
        random_logistic,
    ),
    "Resets and switches": (
        leaky_integrate_and_fire,
        izhikevich,
        impact_oscillator,
        switched_scroll,
    ),
}
"""The factory functions, grouped by the headings of the gallery."""

CATALOGUE: dict[str, Callable[..., System]] = {
    factory.__name__: factory for group in GROUPS.values() for factory in group
}
"""The factory function of each system, by name."""
