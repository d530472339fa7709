"""Compiles and launches one Taichi kernel on torch tensors."""
