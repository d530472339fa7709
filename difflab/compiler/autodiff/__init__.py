"""Derivatives, as transforms from IR to IR."""
