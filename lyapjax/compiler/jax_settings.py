"""Copying JAX's settings to another thread or process. Its context managers are thread-local."""

import contextlib
from collections.abc import Iterator, Mapping

import jax

# `jax.config.values` lists every setting, but only this registry has all their context managers.
from jax._src.config import config_states


def get_jax_settings() -> dict[str, object]:
    """Return the calling thread's value of every JAX setting that has a context manager."""
    return {name: state.value for name, state in config_states.items()}


def get_jax_setting(name: str) -> object:
    return config_states[name].value


def get_current_mesh() -> jax.sharding.Mesh | None:
    """Return the mesh of `jax.set_mesh`, or None under a transformation, where JAX hides it."""
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        return None


@contextlib.contextmanager
def apply_jax_settings(
    settings: Mapping[str, object], mesh: jax.sharding.Mesh | None
) -> Iterator[None]:
    """Use `settings` and `mesh` in the calling thread."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if get_jax_setting(name) != value:
                stack.enter_context(config_states[name](value))
        if mesh is not None and not mesh.empty:
            stack.enter_context(jax.set_mesh(mesh))
        yield
