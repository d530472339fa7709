"""Reads IR: which elements a kernel accesses, and which accesses depend on each other."""
