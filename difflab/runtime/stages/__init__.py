"""Traces the stages of a program, and compiles each to a task for the launcher."""
