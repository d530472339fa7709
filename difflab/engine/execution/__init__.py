"""Runs a step many times, forward and backward, and holds its histories."""
