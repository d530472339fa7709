"""Holds derivatives to finite differences, and names the stage that is wrong."""
