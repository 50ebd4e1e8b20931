"""The versions, hardware and settings on which the bits of a rollout may depend."""

from __future__ import annotations

import os
import platform
import sys

import jax
import numpy as np

from lyapjax.core.cpu_count import count_usable_cpus

_PACKAGES = "lyapjax", "jax", "jaxlib", "numpy", "flax"


def describe_environment() -> dict[str, str]:
    versions = {name: sys.modules[name].__version__ for name in _PACKAGES if name in sys.modules}
    blas = np.show_config(mode="dicts").get("Build Dependencies", {}).get("blas", {})
    (device,) = jax.device_put(False).devices()
    return versions | {
        "python": platform.python_version(),
        "blas": f"{blas.get('name')} {blas.get('version')}",
        "system": f"{platform.system()} {platform.machine()}",
        "device": device.device_kind,
        "cores": str(count_usable_cpus()),
        "matmul_precision": str(jax.config.jax_default_matmul_precision or "default"),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
    }
