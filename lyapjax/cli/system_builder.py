"""Construction of the system that a command line names, from the catalogue or a Python file."""

from __future__ import annotations

import dataclasses
import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

import numpy as np

from lyapjax.cli.parsing import parse_override, parse_value
from lyapjax.core.formatting import format_unknown_name, format_value
from lyapjax.core.tracers import get_namespace
from lyapjax.core.validation import check_choice
from lyapjax.dynamics.system import System
from lyapjax.equations.state_structure import StateStructure
from lyapjax.steppers.methods.solvers import get_solver_by_name
from lyapjax.systems import CATALOGUE


@dataclasses.dataclass(frozen=True)
class SystemBuilder:
    """Builds the system that a command line describes, for any values of its swept arguments."""

    source: str
    factory: Callable[..., object]
    fixed_arguments: dict[str, object]
    swept_names: tuple[str, ...]
    """The axes that are arguments of `factory`, or entries of one such as `rates[0]`."""
    replacements: dict[str, object]
    """Overrides that `factory` does not take, which `System.replace` applies."""
    settings: dict[str, Any]
    """The integration options that were given: `dt`, `solver`, `rtol` and `atol`."""
    x0_text: str | None

    def build_system(self, swept_values: Mapping[str, object]) -> System:
        system = self.factory(
            **_bind_arguments(self.factory, self.fixed_arguments | {**swept_values})
        )
        if not isinstance(system, System):
            raise TypeError(f"{self.source} must be a Flow, a Map, or a function that returns one.")
        settings = dict(self.settings)
        for name in settings:
            if not hasattr(system, name):
                type_name = type(system).__name__
                raise ValueError(f"--{name} is for flows, and {self.source} is a {type_name}.")
        if "solver" in settings:
            settings["solver"] = get_solver_by_name(settings["solver"])
        system = system.replace(**self.replacements | settings)
        return system if self.x0_text is None else _replace_initial_state(system, self.x0_text)


def load_builder(
    source: str,
    overrides: list[str],
    axes: Mapping[str, np.ndarray],
    settings: dict[str, Any],
    x0_text: str | None,
) -> SystemBuilder:
    """Load `source`, and find the NAME=VALUE `overrides` and `axes` that its factory takes."""
    values = dict(map(parse_override, overrides))
    is_file = ":" in source or source.lower().endswith(".py")
    loaded = _load_from_file(source) if is_file else _load_from_catalogue(source)
    factory = loaded if callable(loaded) else lambda: loaded
    if not is_file:
        for name in values:
            check_choice(f"parameter of {source},", name, inspect.signature(factory).parameters)
    samples = [values | {name: axis[i].item() for name, axis in axes.items()} for i in (0, -1)]
    names = _select_arguments(source, factory, samples)
    return SystemBuilder(
        source,
        factory,
        fixed_arguments={name: value for name, value in values.items() if name in names},
        swept_names=tuple(name for name in axes if name in names),
        replacements={name: value for name, value in values.items() if name not in names},
        settings=settings,
        x0_text=x0_text,
    )


def _select_arguments(
    source: str, factory: Callable[..., object], samples: list[dict[str, object]]
) -> set[str]:
    """Return the names in `samples`, two sets of values, that must be passed to `factory`."""
    parameters = inspect.signature(factory).parameters.values()
    declared = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    names = {name for name in samples[0] if name in declared}
    # Without an array to modify, as for a default of None, an entry is left to the built system.
    arrays = {name for name, p in declared.items() if np.iterable(samples[0].get(name, p.default))}
    names |= {name for name in samples[0] if _split_entry(name)[0] in arrays}
    if missing := [
        name for name, p in declared.items() if p.default is p.empty and name not in names
    ]:
        raise TypeError(
            f"{source} needs the arguments {', '.join(missing)}. Pass them as "
            "NAME=VALUE or, if it is a right-hand side, wrap it in lj.Flow or lj.Map."
        )
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        return names
    keywords = {name for name in samples[0] if name.isidentifier()} - names
    base = _bind_arguments(factory, {name: samples[0][name] for name in names})
    return names | {
        name
        for name in keywords
        if _reads_keyword(factory, base, name, [sample[name] for sample in samples])
    }


def _reads_keyword(
    factory: Callable[..., object], arguments: dict[str, object], name: str, values: list[object]
) -> bool:
    """Return whether `name` is for the `**kwargs` of `factory` rather than for `System.replace`."""

    def get_value(system: Any) -> object:
        is_key = isinstance(system.params, dict) and name in system.params
        return system.params[name] if is_key else getattr(system, name)

    try:
        default = get_value(factory(**arguments))
    except Exception:  # The factory requires a keyword, or its system has nothing of this name.
        return True
    try:
        systems = [factory(**arguments, **{name: value}) for value in values]
    except TypeError:  # It forwards its keywords to a function that has no such argument.
        return False
    expected = np.asarray(default)
    return not all(np.array_equal(np.asarray(get_value(system)), expected) for system in systems)


def _split_entry(name: str) -> tuple[str, tuple[int, ...]]:
    """Split `weights[0,1]` into the name and the index. Any other name has an empty index."""
    match = re.fullmatch(r"(\w+)\[(\d+(?:,\d+)*)\]", name)
    return (match[1], tuple(map(int, match[2].split(",")))) if match else (name, ())


def _bind_arguments(factory: Callable[..., object], values: dict[str, object]) -> dict[str, object]:
    """Return `values` as keyword arguments, with each entry written into a copy of its array."""
    entries = {name: _split_entry(name) for name in values}
    arguments = {name: value for name, value in values.items() if not entries[name][1]}
    for label, (name, index) in entries.items():
        if index:
            default = inspect.signature(factory).parameters[name].default
            try:
                arguments[name] = _replace_entry(arguments.get(name, default), index, values[label])
            except (TypeError, ValueError, IndexError):
                raise ValueError(
                    f"{label} is not an entry of the argument `{name}`, which is "
                    f"{format_value(arguments.get(name, default))}. Pass it as {name}=[...]."
                ) from None
    return arguments


def _replace_entry(container: Any, index: tuple[int, ...], value: object) -> object:
    """Return a copy of a nested list, tuple or array, of the same type, with one entry changed."""
    if not index:
        return value
    items = list(container)
    items[index[0]] = _replace_entry(items[index[0]], index[1:], value)
    is_sequence = type(container) in (list, tuple)
    return type(container)(items) if is_sequence else get_namespace(items).array(items)


def _replace_initial_state(system: System, text: str) -> System:
    """Return `system` with `x0` parsed from `text`, structured like `system.x0` if that is set."""
    x0 = parse_value("--x0", text)
    if system.x0 is not None:
        structure, vector = StateStructure.from_state(system.x0), np.ravel(x0)
        if structure.size != len(vector):
            actual = f"{len(vector)} number" + "s" * (len(vector) != 1)
            raise ValueError(f"--x0 has {actual}, but the state has {structure.size}.")
        x0 = structure.unflatten(vector)
    return system.replace(x0=x0)


def _load_from_catalogue(name: str) -> object:
    check_choice("system", name, [*CATALOGUE, "FILE.py:NAME"])
    return CATALOGUE[name]


def _load_from_file(source: str) -> object:
    file, _, name = source.rpartition(":")
    if not (file.lower().endswith(".py") and name):
        raise ValueError(f"Expected FILE.py:NAME for a system in a Python file, not {source!r}.")
    path = Path(file)
    loader: Any = SourceFileLoader("_lyapjax_user_system", file)
    spec = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    if not path.is_file() or spec is None:
        raise ValueError(f"There is no file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(
        0, str(path.resolve().parent)
    )  # As for a script, sibling modules can be imported.
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ValueError(f"Running {file} raised {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        systems = [key for key, value in vars(module).items() if isinstance(value, System)]
        raise ValueError(
            format_unknown_name(f"name in {file},", name, systems or ["(it defines no system)"])
        )
    return getattr(module, name)
