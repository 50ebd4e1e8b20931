"""Models that predict local exponents from recent states."""

import lazy_loader

# The exports are listed in `__init__.pyi`. Each is imported on first use, so that the trees do not
# import Flax and `fit` does not import Optuna.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
