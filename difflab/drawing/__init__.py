"""Pictures, plots and videos for the examples. Needs no display or GPU."""
