"""Smooth balls on a table."""
