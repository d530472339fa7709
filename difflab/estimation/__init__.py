"""Least squares on forward mode, with standard errors that allow for correlated residuals."""
