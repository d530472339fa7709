"""Translates Taichi source to IR. It is the only user of Taichi's private interface."""
