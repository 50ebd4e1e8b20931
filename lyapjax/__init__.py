"""Lyapunov exponents in JAX: right by default, with error bars, and fast."""

import lazy_loader

from lyapjax.version import __version__ as __version__

# Each name in `__init__.pyi` is imported on first use, so that `lyapjax --help` does not load JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
