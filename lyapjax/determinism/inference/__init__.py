"""The implementation of `infer`."""
