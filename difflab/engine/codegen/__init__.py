"""Turns the stages of a step into kernels."""
