"""The platform and the devices on which the current call runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax


def get_platform() -> str:
    """Return "cpu", "gpu" or "tpu". Unlike `jax.default_backend`, respect `jax.default_device`."""
    default_device = jax.config.jax_default_device
    if default_device is None:
        return jax.default_backend()
    return getattr(default_device, "platform", default_device)


def is_cpu() -> bool:
    return get_platform() == "cpu"


def get_local_devices() -> list[jax.Device]:
    """Return the devices of this process, or only the one selected by `jax.default_device`."""
    default_device = jax.config.jax_default_device
    if isinstance(default_device, jax.Device):
        return [default_device]
    return jax.local_devices(backend=default_device)


@contextlib.contextmanager
def use_cpu() -> Iterator[jax.Device]:
    """Make a CPU the default device unless `JAX_PLATFORMS` excludes it, and yield the device."""
    platforms = jax.config.jax_platforms
    has_cpu = not platforms or "cpu" in platforms.split(",")
    device = (jax.local_devices(backend="cpu") if has_cpu else get_local_devices())[0]
    # The default device is part of JAX's cache keys, so a redundant setting would recompile.
    with contextlib.nullcontext() if is_cpu() else jax.default_device(device):
        yield device


def has_float64_support() -> bool:
    return get_platform() in ("cpu", "gpu")
