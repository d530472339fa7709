"""From IR to SIMD machine code, through LLVM, and the launcher that calls it."""
