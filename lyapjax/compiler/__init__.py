"""Analysis and rewriting of jaxprs, and every use of an unstable JAX or XLA interface."""
