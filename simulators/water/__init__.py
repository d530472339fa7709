"""Ripples on a pool."""
