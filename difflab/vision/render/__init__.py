"""The renderers and their kernels."""
