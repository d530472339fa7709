"""Advances a state for a rollout."""
