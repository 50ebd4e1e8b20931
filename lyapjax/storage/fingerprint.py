"""Comparing the fingerprint in a checkpoint with that of the present call."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type Fingerprint = dict[str, Any]
"""Parsed JSON. Its keys are part of the stored format; see `drivers.fingerprint`."""

_DIGEST_KEYS = "params", "x0", "grid"
_LATE_ROUNDING_FACTOR = 100
"""The rounding error of a phase such as `omega * t` grows with the time."""


def format_exact_fields(fingerprint: Fingerprint) -> str:
    """Return `fingerprint` as text, without the values that another processor may round otherwise.

    Each stored part holds a digest of this text, so its form is fixed.
    """
    function = fingerprint.get("function", {})
    exact_fields = fingerprint | {"function": function.get("digest")}
    return str(exact_fields) + function.get("nested digest", "")


def describe_differences(stored: Fingerprint, current: Fingerprint) -> list[str]:
    """Return a phrase for each way in which `stored` differs from `current`."""
    if stored["verb"] != current["verb"]:
        return [f"it was made by {stored['verb']}"]
    differences = [
        f"{key} differs" if key in _DIGEST_KEYS else f"{key} was {stored.get(key)}"
        for key in dict.fromkeys([*current, "grid"])  # A single run has no grid.
        if key != "function" and stored.get(key) != current.get(key)
    ]
    is_same_function = _is_same_function(stored["function"], current["function"])
    return differences or ([] if is_same_function else ["the function differs"])


def _is_same_function(stored: Fingerprint, current: Fingerprint) -> bool:
    # Another release may trace a function to other operations, so then only its values count.
    digest_keys = ["digest", "nested digest"] if stored["traced by"] == current["traced by"] else []
    if "part probes" not in stored:
        # Release 0.1.0 probed only the main function, but `digest` is still computed as it was.
        stored_jax, current_jax = (x["traced by"].partition(", ")[2] for x in (stored, current))
        digest_keys = ["digest"] if stored_jax == current_jax else []
    tolerance, current_probes = current["rounding"], current["part probes"]
    stored_probes = stored.get("part probes") or current_probes
    return (
        all(stored[key] == current[key] for key in digest_keys)
        and _are_probes_close(stored["probe"], current["probe"], tolerance)
        and stored_probes.keys() == current_probes.keys()
        and all(
            _are_probes_close(probe, current_probes[name], _LATE_ROUNDING_FACTOR * tolerance)
            for name, probe in stored_probes.items()
        )
    )


def _are_probes_close(stored: ArrayLike, current: ArrayLike, tolerance: float) -> bool:
    stored, current = np.asarray(stored), np.asarray(current)
    return bool(np.all(np.abs(stored - current) <= tolerance * np.max(np.abs(current), axis=0)))
