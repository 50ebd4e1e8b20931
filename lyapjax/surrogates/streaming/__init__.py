"""The streaming surrogate: Benettin's method applied to dynamics that are learned from states.

A local exponent depends on the tangent basis, which depends on a longer past than a fixed history
of states contains. The surrogate therefore carries its own basis. It propagates the basis with the
Jacobian of a network that maps each state to the next, and a readout maps the growth of the basis
to the exponents.
"""
