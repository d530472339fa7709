"""From Taichi source to IR. This is the only user of Taichi's private interface: read it against Taichi's source before
moving the pin.

Taichi's Python layer walks the source and expands its matrices, structs and library functions. Its C++ core is never
started: `stand_in.py` takes its place, and builds IR at once.
"""
