"""Smoke test of an installed lyapjax without extras. `run` starts it outside the source tree."""

import importlib.resources
import sys
from pathlib import Path

import numpy as np

import lyapjax as lj

assert Path(lj.__file__).is_relative_to(sys.prefix), f"{lj.__file__} is not the installed copy"
assert (importlib.resources.files(lj) / "py.typed").is_file()

# Every public name imports with the required dependencies alone.
for module in (lj, lj.determinism, lj.plot, lj.surrogates, lj.systems):
    for name in module.__all__:
        getattr(module, name)

# These two statements read the package's data files.
reference = lj.systems.REFERENCES["lozi"]
lj.surrogates.tuned(lj.surrogates.RegressionTree, "lorenz63")

result = lj.spectrum(lj.systems.lozi())
np.testing.assert_allclose(result.exponents, reference.exponents, atol=0.01)
assert lj.load("lorenz.npz").verdict == "chaotic"  # Written by `lyapjax spectrum`.

try:
    lj.surrogates.RegressionTree.from_sklearn(None)
except ImportError as error:
    print(f"Raised the expected error: {error}")
else:
    raise AssertionError("scikit-learn is installed, but this test requires no extras.")
