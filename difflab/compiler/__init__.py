"""One kernel, from source to machine code. It knows no simulator, and no torch graph."""
