"""The compiled loop: advance the tangent vectors, factorize them, and sum their growth.

Start with `cycle`, which has the algorithm, and `state`, which has the data that it carries.
"""
