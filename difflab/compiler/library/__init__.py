"""Functions for kernels to call."""
