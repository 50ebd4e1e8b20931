"""Single integration steps. This package and `dynamics` are the only users of Diffrax."""
