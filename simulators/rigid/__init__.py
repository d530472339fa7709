"""Boxes and discs in the plane."""
