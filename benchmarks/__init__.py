"""Times difflab beside JAX and eager PyTorch. Run with `scripts/benchmark`."""
