"""difflab's own compiler for CPUs: from what Taichi has translated to SIMD machine code, and its adjoint."""
