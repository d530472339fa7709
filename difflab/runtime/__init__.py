"""Runs a program: its launch plan, memory layout, launches and checks."""
