"""Finds which features of which geoms touch, and then, with a gradient, where and how deeply."""
