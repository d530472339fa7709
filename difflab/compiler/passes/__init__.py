"""Transforms from IR to IR, for any device."""
