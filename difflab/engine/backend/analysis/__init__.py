"""Reads a kernel while Taichi translates it: what it touches, and whether its adjoint will be right."""
